//! Bypassing a CUDA toolkit's stub `libcuda.so`, whose functions all fail.
//!
//! cudarc opens `libcuda.so` before the driver's `libcuda.so.1`, so it finds the stub if the toolkit's `stubs`
//! directory is in the loader's path. The loader prefers a loaded library whose soname matches, and looks symbols up in
//! its dependencies. So an empty library with the soname `libcuda.so` that depends on `libcuda.so.1` redirects cudarc.

use std::{
    ffi::c_int,
    fs::File,
    io::Write,
    mem,
    os::fd::{AsRawFd, FromRawFd},
};

use cudarc::driver::sys::CUresult;
use libloading::Library;

/// Makes `libcuda.so` resolve to `libcuda.so.1` if it would resolve to a stub. It has no effect if that fails.
pub(super) fn bypass_stub() {
    // SAFETY: loading the driver or its stub runs only its own initializers.
    let Ok(library) = (unsafe { Library::new("libcuda.so") }) else { return };
    // SAFETY: the symbol has this signature in `cuda.h`, and its argument is valid for writes.
    let status = unsafe {
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion").map(|function| function(&mut 0))
    };
    if status.is_ok_and(|status| status == CUresult::CUDA_ERROR_STUB_LIBRARY as c_int) {
        // The stub has the driver's soname, so it must be unloaded first.
        drop(library);
        mem::forget(load_alias());
    } else {
        mem::forget(library);
    }
}

/// The file must stay open, because the loader identifies the library by a path that contains its descriptor.
fn load_alias() -> Option<(File, Library)> {
    // SAFETY: the name is a valid C string.
    let descriptor = unsafe { libc::memfd_create(c"libcuda.so".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: a non-negative result is a new descriptor that nothing else owns.
    let mut file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
    file.write_all(&build_alias_image()).ok()?;
    // SAFETY: the library has no code, and loading the driver runs only its own initializers.
    let library = unsafe { Library::new(format!("/proc/self/fd/{}", file.as_raw_fd())) }.ok()?;
    Some((file, library))
}

/// Returns a little-endian ELF64 shared library that has only a soname and a dependency.
fn build_alias_image() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0libcuda.so\0libcuda.so.1\0";
    const DYNAMIC_OFFSET: u64 = 64 + 3 * 56;
    const DYNAMIC_BYTES: u64 = 7 * 16;
    const SYMBOLS_OFFSET: u64 = DYNAMIC_OFFSET + DYNAMIC_BYTES;
    const STRINGS_OFFSET: u64 = SYMBOLS_OFFSET + 24;
    const FILE_BYTES: u64 = STRINGS_OFFSET + STRINGS.len() as u64;
    const READ_WRITE: u64 = ((libc::PF_R | libc::PF_W) as u64) << 32;
    let machine = u64::from(if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 });

    let words: [&[u64]; 9] = [
        // `Elf64_Ehdr`: the identification; the type, the machine and the version; the entry point and two offsets;
        // the sizes of this header and of a program header; the number of program headers.
        &[u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), 0, u64::from(libc::ET_DYN) | machine << 16 | 1 << 32],
        &[0, 64, 0, 64 << 32 | 56 << 48, 3],
        // `Elf64_Phdr`: the type and the flags, the offset, two addresses, two sizes and the alignment.
        &[u64::from(libc::PT_LOAD) | READ_WRITE, 0, 0, 0, FILE_BYTES, FILE_BYTES, 1 << 16],
        &[u64::from(libc::PT_DYNAMIC) | READ_WRITE, DYNAMIC_OFFSET, DYNAMIC_OFFSET, 0, DYNAMIC_BYTES, DYNAMIC_BYTES, 8],
        &[u64::from(libc::PT_GNU_STACK) | READ_WRITE, 0, 0, 0, 0, 0, 16],
        // `Elf64_Dyn`: `DT_SONAME` and `DT_NEEDED`, with offsets in `STRINGS`.
        &[14, 1, 1, 12],
        // `DT_STRTAB` and `DT_STRSZ`.
        &[5, STRINGS_OFFSET, 10, STRINGS.len() as u64],
        // `DT_SYMTAB`, `DT_SYMENT` and `DT_NULL`.
        &[6, SYMBOLS_OFFSET, 11, 24, 0, 0],
        // The null `Elf64_Sym`.
        &[0; 3],
    ];
    words.concat().into_iter().flat_map(u64::to_le_bytes).chain(STRINGS.iter().copied()).collect()
}
