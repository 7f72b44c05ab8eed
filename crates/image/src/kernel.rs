//! Firecracker boots an ELF kernel; distributions ship it compressed inside a bzImage.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use crate::elf;

const MAX_KERNEL_BYTES: u64 = 1 << 30;
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// The ELF kernel in `file`, which is one already or a bzImage compressed with zstd.
pub fn extract(file: Vec<u8>) -> Result<Vec<u8>> {
    if file.starts_with(elf::MAGIC) {
        return Ok(file);
    }
    let payload = payload(&file).context("neither an ELF kernel nor a whole bzImage")?;
    if !payload.starts_with(ZSTD_MAGIC) {
        bail!("this bzImage is not compressed with zstd; unpack it with the kernel's scripts/extract-vmlinux");
    }
    let mut kernel = Vec::new();
    // The kernel's build appends the unpacked size to the frame.
    let decoder = zstd::Decoder::new(payload)?.single_frame();
    decoder.take(MAX_KERNEL_BYTES).read_to_end(&mut kernel).context("the bzImage is damaged")?;
    ensure!(kernel.starts_with(elf::MAGIC), "the bzImage holds no ELF kernel");
    Ok(kernel)
}

/// The offsets are those of the x86 boot protocol's set-up header.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| usize::try_from(u32::from_le_bytes(image.get(at..at + 4)?.try_into().ok()?)).ok();
    if image.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
    image.get(start..start + field(0x24c)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bz_image(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * 512 + 40];
        image[0x1f1] = 2;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x248] = 40;
        image[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len() + 4).unwrap().to_le_bytes());
        [&image, payload, b"size", b"the decompressor"].concat()
    }

    #[test]
    fn the_elf_comes_out_of_a_bz_image_or_is_kept() {
        let kernel = b"\x7fELF and the rest".to_vec();
        assert_eq!(extract(bz_image(&zstd::encode_all(&kernel[..], 1).unwrap())).unwrap(), kernel);
        assert_eq!(extract(kernel.clone()).unwrap(), kernel);
    }

    #[test]
    fn other_files_are_refused_with_the_reason() {
        let reason = |file: Vec<u8>| extract(file).unwrap_err().to_string();
        assert!(reason(b"hello".to_vec()).contains("neither"));
        assert!(reason(bz_image(b"\x1f\x8b gzip")).contains("extract-vmlinux"));
        assert!(reason(bz_image(&zstd::encode_all(&b"text"[..], 1).unwrap())).contains("no ELF"));
        assert!(reason(bz_image(ZSTD_MAGIC)[..1578].to_vec()).contains("whole"));
    }
}
