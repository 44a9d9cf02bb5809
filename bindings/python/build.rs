//! Compiles the C++ that converts errors to exceptions.

fn main() {
    const SOURCE: &str = "src/torch/abi/trampoline.cpp";
    println!("cargo::rerun-if-changed={SOURCE}");
    cc::Build::new().cpp(true).std("c++17").file(SOURCE).compile("trampoline");
}
