//! Saving over an existing file.

use std::{
    fs::{self, File, Permissions},
    io::Read,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
    process::Command,
    thread,
};

use sparsevox::{Result, TensorView, points::write_npy};

trials! {
    cpu_only: save_preserves_metadata, save_applies_the_umask_to_a_new_file, save_follows_symlinks,
        save_preserves_hard_links, save_writes_to_a_fifo;
}

fn save_array(path: &Path) -> Result<()> {
    write_npy(path, TensorView::new(&[1f32, 2.0, 3.0], &[1, 3])?)
}

fn is_saved_array(path: &Path) -> bool {
    sparsevox::points::read_points(path, None).is_ok_and(|cloud| cloud.points.shape() == [1, 3])
}

fn save_preserves_metadata() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    for mode in [0o600, 0o666, 0o750, 0o444] {
        let path = directory.path().join(format!("{mode:o}.npy"));
        fs::write(&path, "old").unwrap();
        // These need root, and support in the file system.
        let _ = (xattr::set(&path, "user.origin", b"test"), chown(&path, Some(12345), Some(23456)));
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        let get_metadata = || {
            let metadata = fs::metadata(&path).unwrap();
            (metadata.mode(), metadata.uid(), metadata.gid(), xattr::get(&path, "user.origin").ok())
        };
        let (expected, mut reader) = (get_metadata(), File::open(&path).unwrap());
        let is_writable = File::options().write(true).open(&path).is_ok();
        assert_eq!((save_array(&path).is_ok(), is_saved_array(&path)), (is_writable, is_writable));
        assert_eq!(get_metadata(), expected);
        let mut old_contents = String::new();
        reader.read_to_string(&mut old_contents).unwrap();
        assert_eq!(old_contents, "old");
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 4);
    Ok(())
}

fn save_applies_the_umask_to_a_new_file() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let [path, reference] = ["a.npy", "b"].map(|name| directory.path().join(name));
    save_array(&path)?;
    assert_eq!(fs::metadata(path).unwrap().mode(), File::create(reference).unwrap().metadata().unwrap().mode());
    Ok(())
}

fn save_follows_symlinks() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let [link, second_link, target] = ["a.npy", "models/b.npy", "models/c.npy"].map(|name| directory.path().join(name));
    fs::create_dir(directory.path().join("models")).unwrap();
    symlink("models/b.npy", &link).and(symlink("c.npy", &second_link)).unwrap();
    // The link dangles in the first iteration.
    for _ in 0..2 {
        save_array(&link)?;
        assert!(link.is_symlink() && second_link.is_symlink() && is_saved_array(&target));
        fs::write(&target, "old").unwrap();
    }
    Ok(())
}

fn save_preserves_hard_links() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let [path, link] = ["a.npy", "b.npy"].map(|name| directory.path().join(name));
    fs::write(&path, [1; 1000]).and_then(|()| fs::hard_link(&path, &link)).unwrap();
    save_array(&path)?;
    assert!(is_saved_array(&path) && is_saved_array(&link));
    Ok(())
}

fn save_writes_to_a_fifo() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.npy");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let reader_path = path.clone();
    let reader = thread::spawn(move || is_saved_array(&reader_path));
    save_array(&path)?;
    assert!(fs::metadata(&path).unwrap().file_type().is_fifo() && reader.join().unwrap());
    Ok(())
}
