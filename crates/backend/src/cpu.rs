//! The kind of CPU, which saved memory depends on.

use std::arch::x86_64::__cpuid;

/// The vendor, family and model: a memory snapshot runs only where these are the same.
pub fn cpu_kind() -> String {
    let vendor = __cpuid(0);
    let vendor = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).concat();
    let (family, model) = family_and_model(__cpuid(1).eax);
    format!("x86_64 {} family {family} model {model}", String::from_utf8_lossy(&vendor).trim())
}

fn family_and_model(signature: u32) -> (u32, u32) {
    let field = |shift: u32, mask: u32| (signature >> shift) & mask;
    let family = field(8, 0xf) + if field(8, 0xf) == 0xf { field(20, 0xff) } else { 0 };
    let model = field(4, 0xf) + if family >= 6 { field(16, 0xf) << 4 } else { 0 };
    (family, model)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cpu_kind_agrees_with_the_kernel() {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let field = |name: &str| {
            let mut pairs = info.lines().filter_map(|line| line.split_once(':'));
            pairs.find(|(key, _)| key.trim() == name).unwrap().1.trim()
        };
        let expected = format!("x86_64 {} family {} model {}", field("vendor_id"), field("cpu family"), field("model"));
        assert_eq!(super::cpu_kind(), expected);
    }
}
