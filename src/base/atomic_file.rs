//! File replacement that is atomic wherever a rename can preserve the file's identity.

use std::{
    env,
    fs::{self, File},
    io::{self, ErrorKind, Seek},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// Replaces the contents of `path` with what `write` writes. If `write` fails, an existing regular file is unchanged.
///
/// The outcome is that of opening `path` for writing: symbolic links are followed, a read-only file is an error, and
/// the mode, owner, extended attributes and hard links are preserved. The contents go to a temporary file, which is
/// renamed to `path` or, if a rename cannot preserve all of those, copied into it.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut existing = match File::options().write(true).open(path) {
        Ok(file) => Some(file),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    if let Some(device) = &mut existing
        && !device.metadata()?.is_file()
    {
        return write(device);
    }
    let target = resolve_symlinks(path)?;
    let directory = target.parent().ok_or(ErrorKind::InvalidInput)?;
    let Some(mut existing) = existing else {
        // `File::create_new` applies the umask, whereas tempfile's default mode is 0600.
        let mut temporary = tempfile::Builder::new().make_in(directory, |path| File::create_new(path))?;
        write(temporary.as_file_mut())?;
        temporary.persist(&target)?;
        return Ok(());
    };
    // A writable file may be in a read-only directory.
    let mut temporary = NamedTempFile::new_in(directory).or_else(|_| NamedTempFile::new_in(env::temp_dir()))?;
    write(temporary.as_file_mut())?;
    if copy_metadata(&existing, temporary.as_file()).is_ok() {
        temporary.as_file().sync_all()?;
        // A rename fails across file systems, and onto a bind mount.
        let Err(error) = temporary.persist(&target) else { return Ok(()) };
        temporary = error.file;
    }
    temporary.rewind()?;
    let length = io::copy(temporary.as_file_mut(), &mut existing)?;
    existing.set_len(length)
}

/// Follows the symbolic links in the last component of `path`. Unlike `fs::canonicalize`, it accepts a dangling link.
fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    const MAX_LINK_COUNT: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINK_COUNT {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// Copies the owner, extended attributes and mode. Fails if `destination` cannot become equivalent to `source`.
fn copy_metadata(source: &File, destination: &File) -> io::Result<()> {
    let metadata = source.metadata()?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};

        use xattr::FileExt;

        if metadata.nlink() != 1 {
            return Err(ErrorKind::TooManyLinks.into());
        }
        fchown(destination, Some(metadata.uid()), Some(metadata.gid()))?;
        // A new file inherits the directory's default ACL, if there is one.
        let _ = destination.remove_xattr("system.posix_acl_access");
        for name in source.list_xattr().into_iter().flatten() {
            destination.set_xattr(&name, &source.get_xattr(&name)?.unwrap_or_default())?;
        }
    }
    destination.set_permissions(metadata.permissions())
}
