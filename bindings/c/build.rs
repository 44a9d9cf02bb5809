//! Names the library, so that programs do not record the path that they were linked with.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsparsevox_c.so");
}
