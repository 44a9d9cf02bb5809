//! Compares every kernel's parameters with its Rust struct. It requires NVRTC but no GPU.

use rayon::prelude::*;

use super::kernel::{KernelParams, Parameter};
use crate::runtime::{
    Architecture, KernelKey, TEST_ARCHITECTURES,
    jit::{compile_tests::compile_for_test, cubin::Cubin, kernel::SOURCES},
};

/// What `define_kernel` registers for each kernel.
pub(crate) struct Signature {
    path: &'static str,
    /// `NAME=value` pairs, separated by spaces.
    test_constants: &'static str,
    get_parameters: fn() -> Vec<Parameter>,
}

inventory::collect!(Signature);

impl Signature {
    pub const fn new<P: KernelParams>(test_constants: &'static str) -> Self {
        let get_parameters = || {
            let mut parameters = Vec::new();
            P::for_each_parameter(&mut |parameter| parameters.push(parameter));
            parameters
        };
        Self { path: P::PATH, test_constants, get_parameters }
    }

    fn make_key(&self) -> KernelKey {
        let constants = self.test_constants.split_whitespace().map(|constant| constant.split_once('=').unwrap());
        constants.fold(KernelKey::new(self.path), |key, (name, value)| key.with(name, value.parse().unwrap()))
    }
}

/// Returns the offset and the size of each parameter, from the `EIATTR_KPARAM_INFO` records of `cubin`.
fn read_parameter_layout(cubin: &Cubin) -> Vec<(usize, usize)> {
    const EIATTR_KPARAM_INFO: u8 = 0x17;
    let read_u16 = |bytes: &[u8], offset: usize| usize::from(u16::from_le_bytes([bytes[offset], bytes[offset + 1]]));
    let payloads = cubin.list_attributes(EIATTR_KPARAM_INFO).into_iter();
    let mut parameters: Vec<_> =
        payloads.map(|payload| (read_u16(payload, 4), read_u16(payload, 6), read_u16(payload, 10) >> 2)).collect();
    parameters.sort_unstable();
    parameters.into_iter().map(|(_, offset, size)| (offset, size)).collect()
}

/// Returns the text after the first occurrence of `prefix` in the CUDA sources.
fn find_source_after(prefix: &str) -> &'static str {
    SOURCES.iter().find_map(|(_, text)| text.split_once(prefix)).unwrap_or_else(|| panic!("no source has {prefix}")).1
}

/// Returns the names in a C++ parameter list, and expands the macros whose names end with `_PARAMETERS`.
fn parse_parameter_names(list: &'static str) -> Vec<&'static str> {
    let declarations = list.split(',').filter(|text| text.contains('>') || !text.contains('<'));
    let names = declarations.map(|text| text.trim().rsplit([' ', '*']).next().unwrap());
    let expand = |name: &'static str| match name.ends_with("_PARAMETERS") {
        true => {
            let definition = find_source_after(&format!("#define {name}"));
            let end = definition.match_indices('\n').find(|&(index, _)| !definition[..index].ends_with('\\'));
            parse_parameter_names(&definition[..end.unwrap().0])
        }
        false => vec![name],
    };
    names.flat_map(expand).collect()
}

#[test]
fn every_kernel_has_exactly_one_parameter_struct() {
    let mut expected: Vec<_> = SOURCES.iter().map(|&(path, _)| path).filter(|path| path.ends_with(".cu")).collect();
    let mut actual: Vec<_> = inventory::iter::<Signature>().map(|signature| signature.path).collect();
    expected.sort_unstable();
    actual.sort_unstable();
    assert_eq!(actual, expected);
}

#[test]
fn field_names_match_kernel_parameters() {
    for signature in inventory::iter::<Signature>() {
        let source = find_source_after(&format!("{}(", signature.make_key().entry_point().to_string_lossy()));
        let expected = parse_parameter_names(source.split_once(')').unwrap().0);
        let actual: Vec<_> = (signature.get_parameters)().iter().map(|parameter| parameter.name).collect();
        assert_eq!(actual, expected, "{}", signature.path);
    }
}

#[test]
fn field_offsets_and_sizes_match_compiled_kernels() {
    let signatures: Vec<_> = inventory::iter::<Signature>().collect();
    signatures.par_iter().for_each(|signature| {
        let (key, fields) = (signature.make_key(), (signature.get_parameters)());
        for &arch in TEST_ARCHITECTURES
            .iter()
            .filter(|&&arch| Architecture::get_or_default(arch).has_wgmma || !signature.path.contains("/sm90_"))
        {
            let layout = read_parameter_layout(&Cubin::parse(&compile_for_test(&key, arch), &key, arch));
            assert_eq!(fields.len(), layout.len(), "parameter count of {key} on sm_{arch}");
            let mut padding = 0;
            for (field, (offset, size)) in fields.iter().zip(layout) {
                assert_eq!(field.size, size, "size of {} in {key} on sm_{arch}", field.name);
                // The compiler aligns a parameter within the constant bank, in which the parameters begin at a multiple
                // of only 16 bytes. A launch passes one pointer per field, so the driver applies that padding.
                if field.alignment > 16 {
                    padding = offset.checked_signed_diff(field.offset).unwrap();
                }
                let expected = field.offset.strict_add_signed(padding);
                assert_eq!(offset, expected, "offset of {} in {key} on sm_{arch}", field.name);
            }
        }
    });
}
