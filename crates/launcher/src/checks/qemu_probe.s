/* A Multiboot kernel that is a minimal AMD-V hypervisor. It injects one interrupt into its guest at each VMRUN, while
   its own timer ticks. It writes "2" to QEMU's debug console if the guest ever gets two, and otherwise "1". */

.pushsection .rodata.sandtree_qemu_probe, "a"
.code32
.set .Lbase, 0x100000
.set .Lvmcb, 0x200000
.set .Lhost_state, 0x201000
.set .Lidt, 0x202000
.set .Lguest_stack, 0x210000
.set .Lhost_stack, 0x220000
.set .Lapic, 0xfee00000
.set .Lguest_vector, 0x20
.set .Ltimer_vector, 0x30

.globl SANDTREE_QEMU_PROBE
.hidden SANDTREE_QEMU_PROBE
.balign 8
SANDTREE_QEMU_PROBE:
.Lfile:
    /* The header of a flat image: magic, flags, checksum, its own address, start, end, end of bss, entry. */
    .long 0x1badb002, 0x10000, -(0x1badb002 + 0x10000), .Lbase, .Lbase, 0, 0, .Lbase + .Lentry - .Lfile

.Lgdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
.Lgdt_register:
    .word 23
    .long .Lbase + .Lgdt - .Lfile
.Lidt_register:
    .word 0x7ff
    .long .Lidt
.Lno_idt_register:
    .word 0
    .long 0

/* Pairs of an address and the value to store there. Both handlers lie in the first 64 KiB above .Lbase. */
.Lstores:
    .long .Lidt + 8 * .Lguest_vector, 0x80000 + .Lguest_handler - .Lfile
    .long .Lidt + 8 * .Lguest_vector + 4, .Lbase + 0x8e00
    .long .Lidt + 8 * .Ltimer_vector, 0x80000 + .Ltimer_handler - .Lfile
    .long .Lidt + 8 * .Ltimer_vector + 4, .Lbase + 0x8e00
    .long .Lvmcb + 0x00c, 1                         /* exit on the host's interrupts */
    .long .Lvmcb + 0x010, 3                         /* and on VMRUN and VMMCALL */
    .long .Lvmcb + 0x058, 1                         /* address space id */
    .long .Lvmcb + 0x060, 1 << 24                   /* the guest's interrupt flag does not mask the host's */
    .long .Lvmcb + 0x410, 0x0c9b0008                /* CS */
    .long .Lvmcb + 0x414, -1
    .long .Lvmcb + 0x420, 0x0c930010                /* SS */
    .long .Lvmcb + 0x424, -1
    .long .Lvmcb + 0x464, 23                        /* GDTR */
    .long .Lvmcb + 0x468, .Lbase + .Lgdt - .Lfile
    .long .Lvmcb + 0x484, 0x7ff                     /* IDTR */
    .long .Lvmcb + 0x488, .Lidt
    .long .Lvmcb + 0x4d0, 1 << 12                   /* EFER: SVME */
    .long .Lvmcb + 0x558, 0x11                      /* CR0: protected mode */
    .long .Lapic + 0x0f0, 0x1ff                     /* enable the APIC */
    .long .Lapic + 0x350, 1 << 16                   /* mask the legacy interrupt controller */
    .long .Lapic + 0x3e0, 0xb                       /* divide its clock by 1 */
    .long .Lapic + 0x320, (1 << 17) + .Ltimer_vector /* periodic */
    .long .Lapic + 0x380, 20000
.Lstores_end:

.Lentry:
    lgdt .Lbase + .Lgdt_register - .Lfile
    lidt .Lbase + .Lidt_register - .Lfile
    mov $0x10, %ax
    mov %ax, %ss
    mov %ax, %ds
    mov %ax, %es
    mov $.Lhost_stack, %esp
    push $8
    mov $.Lbase + .Lset_up - .Lfile, %eax
    push %eax
    lret
.Lset_up:
    mov $.Lbase + .Lstores - .Lfile, %esi
    mov $(.Lstores_end - .Lstores) / 8, %ecx
.Lnext_store:
    mov (%esi), %edi
    mov 4(%esi), %eax
    mov %eax, (%edi)
    add $8, %esi
    loop .Lnext_store

    mov $0xc0000080, %ecx                           /* EFER */
    rdmsr
    bts $12, %eax
    wrmsr
    mov $0xc0010117, %ecx                           /* VM_HSAVE_PA */
    mov $.Lhost_state, %eax
    xor %edx, %edx
    wrmsr

    mov $2000, %ebp
.Lnext_run:
    movl $0x202, .Lvmcb + 0x570                     /* RFLAGS */
    movl $.Lguest_stack, .Lvmcb + 0x5d8             /* RSP */
    movl $(1 << 31) + .Lguest_vector, .Lvmcb + 0xa8 /* inject */
    clgi
    sti
    mov $.Lvmcb, %eax
    vmrun
    stgi
    nop
    cli
    /* Each delivery pushes 12 bytes. */
    mov $0x32, %al
    cmpl $.Lguest_stack - 12, .Lvmcb + 0x5d8
    jb .Lreport
    dec %ebp
    jnz .Lnext_run
    mov $0x31, %al
.Lreport:
    out %al, $0xe9
    /* A triple fault ends QEMU. */
    lidt .Lbase + .Lno_idt_register - .Lfile
    ud2

.Lguest_handler:
    mov $1000, %ecx
.Lspin:
    loop .Lspin
    vmmcall

.Ltimer_handler:
    movl $0, .Lapic + 0xb0
    iret

.org .Lfile + {size}
.code64
.popsection
