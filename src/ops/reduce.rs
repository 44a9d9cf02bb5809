//! The reductions of pooling and scatter.

use std::str::FromStr;

use crate::base::{Error, Result};

/// A reduction of rows. The reduction of zero rows is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduce {
    /// The sum of each channel.
    Sum,
    /// The mean of each channel.
    Mean,
    /// The maximum of each channel, or NaN if any value is NaN.
    Max,
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sum" => Ok(Self::Sum),
            "mean" => Ok(Self::Mean),
            "max" => Ok(Self::Max),
            _ => Err(Error::argument("reduce", "sum, mean or max", format!("{name:?}"))),
        }
    }
}
