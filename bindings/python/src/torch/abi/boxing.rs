//! libtorch's boxed calling convention. An operator's schema is generated from its Rust signature, so the two agree.

use std::{ffi::CStr, ptr};

use sparsevox::{Error, Result};

use super::{
    shim::{Handle, call},
    tensor::TorchTensor,
};

unsafe extern "C" {
    fn sparsevox_unbox(boxed: *mut u64) -> u64;
}

/// A type with a name in torch's schemas.
pub trait SchemaType {
    /// The type's name in a schema.
    fn schema() -> String;
}

/// A type that an operator can take.
pub trait Argument: SchemaType + Sized {
    /// Takes ownership of a stack entry.
    ///
    /// # Safety
    /// `value` must be a stack entry of this type's schema, which nothing else will free.
    unsafe fn unbox(value: u64) -> Result<Self>;
}

/// A type that an operator can return.
pub trait Output: SchemaType {
    /// Appends its stack entries.
    fn box_into(self, entries: &mut Vec<u64>) -> Result<()>;
}

/// An integer that torch.compile may treat as a symbol.
#[derive(Clone, Copy)]
pub struct SymInt(i64);

impl From<SymInt> for i64 {
    fn from(size: SymInt) -> Self {
        size.0
    }
}

/// Converts the integer argument `name`, which must not be negative.
pub fn to_usize(name: &str, value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    usize::try_from(value).map_err(|_| Error::argument(name, "a non-negative value", value))
}

/// [`to_usize`] for a list.
pub fn to_usize_vec(name: &str, values: &[impl Into<i64> + Copy]) -> Result<Vec<usize>> {
    values.iter().map(|&value| to_usize(name, value)).collect()
}

macro_rules! impl_scalars {
    ($($type:ty = $schema:literal, |$value:ident| $unbox:expr;)+) => {$(
        impl SchemaType for $type {
            fn schema() -> String {
                $schema.into()
            }
        }

        impl Argument for $type {
            unsafe fn unbox($value: u64) -> Result<Self> {
                Ok($unbox)
            }
        }
    )+};
}

impl_scalars! {
    SymInt = "SymInt", |value| SymInt(value as i64);
    i64 = "int", |value| value as i64;
    f64 = "float", |value| f64::from_bits(value);
    bool = "bool", |value| value as u8 != 0;
    // SAFETY: the entry is an owned tensor handle.
    TorchTensor = "Tensor", |value| unsafe { TorchTensor::from_raw(value as Handle) };
    // SAFETY: the entry is an owned string handle, whose text is copied before it is deleted.
    String = "str", |value| unsafe {
        let text = CStr::from_ptr(call!(torch_string_c_str(value as Handle) => ptr::null())?);
        let text = text.to_string_lossy().into_owned();
        call!(torch_delete_string(value as Handle))?;
        text
    };
}

/// A tensor that the operator writes. `ALIAS` is its alias set, which is unique within a schema.
pub struct Mutable<const ALIAS: char>(pub TorchTensor);

impl<const ALIAS: char> SchemaType for Mutable<ALIAS> {
    fn schema() -> String {
        format!("Tensor({ALIAS}!)")
    }
}

impl<const ALIAS: char> Argument for Mutable<ALIAS> {
    unsafe fn unbox(value: u64) -> Result<Self> {
        // SAFETY: the caller guarantees that `value` is an owned entry of this schema, which is a tensor handle.
        unsafe { TorchTensor::unbox(value) }.map(Self)
    }
}

impl<T: SchemaType> SchemaType for Option<T> {
    fn schema() -> String {
        T::schema() + "?"
    }
}

impl<T: Argument> Argument for Option<T> {
    unsafe fn unbox(value: u64) -> Result<Self> {
        // SAFETY: an optional is null or an owned box around an entry of the inner type.
        (value != 0).then(|| unsafe { T::unbox(sparsevox_unbox(value as *mut u64)) }).transpose()
    }
}

impl<T: SchemaType> SchemaType for Vec<T> {
    fn schema() -> String {
        T::schema() + "[]"
    }
}

impl<T: Argument> Argument for Vec<T> {
    unsafe fn unbox(value: u64) -> Result<Self> {
        let list = value as Handle;
        // SAFETY: the entry is an owned list of owned entries, each unboxed once. Deleting it does not free them.
        unsafe {
            let items = 0..call!(torch_list_size(list) => 0)?;
            let items = items.map(|index| T::unbox(call!(torch_list_get_item(list, index) => 0)?)).collect();
            call!(torch_delete_list(list))?;
            items
        }
    }
}

impl Output for TorchTensor {
    fn box_into(self, entries: &mut Vec<u64>) -> Result<()> {
        entries.push(self.into_raw() as u64);
        Ok(())
    }
}

impl Output for Vec<TorchTensor> {
    fn box_into(self, entries: &mut Vec<u64>) -> Result<()> {
        // SAFETY: the list is newly allocated, and takes ownership of each handle.
        unsafe {
            let list = call!(torch_new_list_reserve_size(self.len()) => ptr::null_mut())?;
            self.into_iter().try_for_each(|tensor| call!(torch_list_push_back(list, tensor.into_raw() as u64)))?;
            entries.push(list as u64);
        }
        Ok(())
    }
}

macro_rules! impl_tuples {
    ($(($($type:ident $index:tt),+))+) => {$(
        impl<$($type: SchemaType),+> SchemaType for ($($type),+) {
            fn schema() -> String {
                format!("({})", [$($type::schema()),+].join(", "))
            }
        }

        impl<$($type: Output),+> Output for ($($type),+) {
            fn box_into(self, entries: &mut Vec<u64>) -> Result<()> {
                $(self.$index.box_into(entries)?;)+
                Ok(())
            }
        }
    )+};
}

impl_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// An entry of the table of operators.
pub struct Operator {
    pub name: &'static str,
    pub schema: fn() -> String,
    /// Unboxes the arguments from a stack of that schema, and writes the results to it.
    pub run: unsafe fn(*mut u64) -> Result<()>,
}

/// Defines functions, and `OPERATORS` with an entry for each. `= "text"` is an argument's default in the schema.
macro_rules! operators {
    ($(
        $(#[$attribute:meta])*
        fn $name:ident($($argument:ident: $type:ty $(= $default:literal)?),+ $(,)?) -> $output:ty $body:block
    )+) => {
        $(
            $(#[$attribute])*
            #[allow(clippy::too_many_arguments)]
            pub(in crate::torch) fn $name($($argument: $type),+) -> sparsevox::Result<$output> $body
        )+

        pub const OPERATORS: &[$crate::torch::abi::boxing::Operator] = &[$($crate::torch::abi::boxing::Operator {
            name: stringify!($name),
            schema: || {
                use $crate::torch::abi::boxing::SchemaType;
                let arguments = [$(<$type>::schema() + concat!(" ", stringify!($argument) $(, "=", $default)?)),+];
                format!("{}({}) -> {}", stringify!($name), arguments.join(", "), <$output>::schema())
            },
            run: |stack| {
                use $crate::torch::abi::boxing::{Argument, Output};
                let mut indices = 0..;
                // SAFETY: libtorch fills the stack by the schema above. Every entry is unboxed before any return.
                $(let $argument = unsafe { <$type>::unbox(stack.add(indices.next().unwrap_or(0)).read()) };)+
                let mut entries = Vec::new();
                $name($($argument?),+)?.box_into(&mut entries)?;
                // SAFETY: the stack has capacity for the schema's results.
                unsafe { stack.copy_from(entries.as_ptr(), entries.len()) };
                Ok(())
            },
        }),+];
    };
}
pub(crate) use operators;
