//! Sizes and names of dtypes.

use sparsevox::{DType, Result};

use crate::support::assertions::assert_error_contains;

trials! {
    cpu_only: dtypes_format_and_parse;
}

fn dtypes_format_and_parse() -> Result<()> {
    let sizes: Vec<usize> = DType::ALL.iter().map(|dtype| dtype.size()).collect();
    assert_eq!(sizes, [8, 4, 2, 2, 1, 1, 8, 4, 2, 1, 1, 1]);
    for &dtype in DType::ALL {
        assert_eq!(dtype.to_string().parse::<DType>()?, dtype);
        assert_eq!(format!("torch.{dtype}").parse::<DType>()?, dtype);
    }
    let parsed = ["float", "half", "bfloat16", "int32", "int8", "uint8", "torch.long", "float8_e4m3fn"].map(str::parse);
    let expected = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I8, DType::U8, DType::I64, DType::F8E4M3];
    assert_eq!(parsed.map(Result::ok), expected.map(Some));
    assert_error_contains("complex64".parse::<DType>(), &["dtype", "float64, float32", "\"complex64\""]);
    Ok(())
}
