use std::{process::Command, sync::LazyLock, thread};

use super::*;

const ARCH: u32 = 80;

fn make_kernel_key(unit_bytes: usize) -> KernelKey {
    KernelKey::new("copy/transpose.cu").with("UNIT_BYTES", unit_bytes).with("RANK", 2)
}

fn get_entry_name(kernel: &KernelKey, arch: u32) -> String {
    super::get_entry_name(kernel, CompileTarget::native(arch), nvrtc::get_version_for_arch(arch).unwrap().0)
}

fn get_cubin_from(directory: &Path) -> Vec<u8> {
    KernelCache { directory: Some(directory.into()) }
        .get_or_compile(&make_kernel_key(4), CompileTarget::native(ARCH))
        .unwrap()
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn get_expected_cubin() -> &'static [u8] {
    static CUBIN: LazyLock<Vec<u8>> =
        LazyLock::new(|| nvrtc::compile_kernel(&make_kernel_key(4), CompileTarget::native(ARCH)).unwrap());
    &CUBIN
}

#[test]
fn entry_is_written_on_miss_and_read_on_hit() -> io::Result<()> {
    let root = tempfile::tempdir()?;
    let directory = root.path().join("missing/parent/cache");
    assert_eq!(get_cubin_from(&directory), get_expected_cubin());
    let entry = directory.join(get_entry_name(&make_kernel_key(4), ARCH));
    assert_eq!(list_files(&directory), std::slice::from_ref(&entry));
    write_entry(&entry, b"from the cache")?;
    assert_eq!(get_cubin_from(&directory), b"from the cache");
    Ok(())
}

#[test]
fn entry_name_depends_on_constants_and_architecture() {
    assert_ne!(get_entry_name(&make_kernel_key(4), 80), get_entry_name(&make_kernel_key(2), 80));
    assert_ne!(get_entry_name(&make_kernel_key(4), 80), get_entry_name(&make_kernel_key(4), 90));
    let native = CompileTarget::native(80);
    let emulated = CompileTarget { device_arch: 80, ..CompileTarget::native(86) };
    let [native, emulated] = [native, emulated].map(|target| super::get_entry_name(&make_kernel_key(4), target, 13));
    assert_ne!(native, emulated);
}

#[test]
fn corrupt_entry_is_replaced() -> io::Result<()> {
    let directory = tempfile::tempdir()?;
    let entry = directory.path().join(get_entry_name(&make_kernel_key(4), ARCH));
    write_entry(&entry, get_expected_cubin())?;
    let valid = fs::read(&entry)?;
    let mut flipped = valid.clone();
    flipped[valid.len() / 2] ^= 1;
    for corrupt in [&[], &valid[..9], &valid[..valid.len() - 1], &flipped] {
        fs::write(&entry, corrupt)?;
        assert_eq!(get_cubin_from(directory.path()), get_expected_cubin());
        assert_eq!(fs::read(&entry)?, valid);
    }
    Ok(())
}

/// Permissions do not apply to root, so the test puts a file at the directory's path, and a directory at the entry's.
#[test]
fn unwritable_cache_still_returns_the_cubin() -> io::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    assert_eq!(get_cubin_from(&file.path().join("cache")), get_expected_cubin());

    let directory = tempfile::tempdir()?;
    let entry = directory.path().join(get_entry_name(&make_kernel_key(4), ARCH));
    fs::create_dir(&entry)?;
    assert_eq!(get_cubin_from(directory.path()), get_expected_cubin());
    assert_eq!(list_files(directory.path()), [entry]);

    assert_eq!(
        KernelCache { directory: None }.get_or_compile(&make_kernel_key(4), CompileTarget::native(ARCH)).unwrap(),
        get_expected_cubin()
    );
    Ok(())
}

#[test]
fn concurrent_reads_never_return_a_partial_entry() -> io::Result<()> {
    let directory = tempfile::tempdir()?;
    let entry = &directory.path().join("entry");
    write_entry(entry, &[0; 1 << 16])?;
    thread::scope(|scope| {
        for byte in 1..=4 {
            scope.spawn(move || {
                for _ in 0..20 {
                    write_entry(entry, &[byte; 1 << 16]).unwrap();
                    assert_eq!(read_entry(entry).map(|cubin| cubin.len()), Some(1 << 16));
                }
            });
        }
    });
    assert_eq!(list_files(directory.path()).len(), 1);
    Ok(())
}

/// Runs itself in three processes of two threads each.
#[test]
fn concurrent_processes_write_one_entry() -> io::Result<()> {
    const WORKER_VARIABLE: &str = "SPARSEVOX_TEST_CACHE_WORKER";
    if env::var_os(WORKER_VARIABLE).is_some() {
        let check_cubin = || {
            assert_eq!(
                KernelCache::from_env().get_or_compile(&make_kernel_key(4), CompileTarget::native(ARCH)).unwrap(),
                get_expected_cubin()
            )
        };
        thread::scope(|scope| drop([scope.spawn(check_cubin), scope.spawn(check_cubin)]));
        return Ok(());
    }
    let directory = tempfile::tempdir()?;
    let mut command = Command::new(env::current_exe()?);
    command
        .arg("concurrent_processes_write_one_entry")
        .env(WORKER_VARIABLE, "1")
        .env("SPARSEVOX_CACHE_DIR", directory.path());
    command.stdout(std::process::Stdio::piped());
    for worker in [command.spawn()?, command.spawn()?, command.spawn()?] {
        let output = worker.wait_with_output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let entries: Vec<_> = list_files(directory.path()).iter().map(|entry| read_entry(entry)).collect();
    assert_eq!(entries, [Some(get_expected_cubin().to_vec())]);
    Ok(())
}
