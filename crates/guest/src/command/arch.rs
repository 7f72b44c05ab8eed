//! System calls without libc, whose wrappers write `errno` and other state of the calling thread.
//! This is the only part of the agent that is specific to x86-64.

use std::arch::asm;

/// Returns the result, or minus the error number.
///
/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn syscall(number: libc::c_long, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: the kernel changes only rax, rcx and r11. The caller answers for the rest.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// Calls `clone3`. The child runs `entry(argument)` on the stack that `args` names.
///
/// # Safety
/// That stack must end on a multiple of 16. It and `argument` must stay valid for as long as the child uses them.
pub unsafe fn clone3<T>(
    args: &libc::clone_args,
    entry: unsafe extern "C" fn(*const T) -> !,
    argument: *const T,
) -> isize {
    let result;
    // SAFETY: for the parent this is a plain system call. The child never leaves the block.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "xor ebp, ebp",
            "mov rdi, r9",
            "call r8",
            "ud2",
            "2:",
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") args, in("rsi") size_of::<libc::clone_args>(), in("r8") entry, in("r9") argument,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
