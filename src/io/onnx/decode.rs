//! Typed access to an ONNX file: its graph, the attributes of a node, and initializers.

use std::io::Cursor;

use half::f16;
use rten_onnx::{
    onnx::{AttributeProto, DataType, GraphProto, ModelProto, NodeProto, TensorProto},
    protobuf::{DecodeMessage, ErrorKind, Fields, OwnedValues, ProtobufError, ReadValue, ValueReader},
};

use crate::{
    base::{Error, Result, require},
    tensor::Tensor,
};

/// The limit on nested messages, which `ModelProto::decode` reads recursively. It is that of Protocol Buffers.
const MAX_DEPTH: usize = 100;

/// Rejects a length beyond the end of the file, for which `ValueReader` would allocate memory or seek backwards.
struct BoundedReader<'a> {
    reader: ValueReader<Cursor<&'a [u8]>>,
    file_size: usize,
}

impl<'a> BoundedReader<'a> {
    fn check_length(&mut self, length: usize) -> Result<&mut ValueReader<Cursor<&'a [u8]>>, ProtobufError> {
        let is_valid = length <= self.file_size - self.reader.position() as usize;
        is_valid.then_some(&mut self.reader).ok_or_else(|| ProtobufError::new(ErrorKind::FieldLengthMismatch))
    }
}

impl ReadValue for BoundedReader<'_> {
    type Types = OwnedValues;

    fn read_i32(&mut self) -> Result<i32, ProtobufError> {
        self.reader.read_i32()
    }

    fn read_i64(&mut self) -> Result<i64, ProtobufError> {
        self.reader.read_i64()
    }

    fn read_varint(&mut self) -> Result<u64, ProtobufError> {
        self.reader.read_varint()
    }

    fn read_bytes(&mut self, length: usize) -> Result<Vec<u8>, ProtobufError> {
        self.check_length(length)?.read_bytes(length)
    }

    fn read_string(&mut self, length: usize) -> Result<String, ProtobufError> {
        self.check_length(length)?.read_string(length)
    }

    fn skip(&mut self, length: usize) -> Result<(), ProtobufError> {
        self.check_length(length)?.skip(length)
    }

    fn position(&self) -> u64 {
        self.reader.position()
    }
}

/// The messages on the paths by which a model can contain a message inside one of its own type.
#[derive(Clone, Copy)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    ValueInfo,
    Type,
    Sequence,
}

impl Message {
    /// The field numbers are those of `onnx.proto`.
    fn get_field_type(self, field_number: u64) -> Option<Self> {
        match (self, field_number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Some(Self::Graph),
            (Self::Graph, 1) => Some(Self::Node),
            (Self::Node, 5) => Some(Self::Attribute),
            (Self::Graph, 11..=13) => Some(Self::ValueInfo),
            (Self::ValueInfo, 2) | (Self::Sequence, 1) => Some(Self::Type),
            (Self::Type, 4) => Some(Self::Sequence),
            _ => None,
        }
    }

    /// Returns whether at most `depth_limit` levels of these messages are nested inside `fields`.
    fn is_within_depth(self, mut fields: Fields<impl ReadValue>, depth_limit: usize) -> Result<bool, ProtobufError> {
        while let Some(mut field) = fields.next()? {
            let Some(message) = self.get_field_type(field.number()) else {
                field.skip()?;
                continue;
            };
            if depth_limit == 0 || !message.is_within_depth(field.read_message(None)?, depth_limit - 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub(super) fn decode_graph(bytes: &[u8]) -> Result<GraphProto> {
    let make_error = |actual: String| Error::argument("file", "a complete ONNX model", actual);
    let make_reader = || BoundedReader { reader: ValueReader::from_buf(bytes), file_size: bytes.len() };
    let convert_error = |error| make_error(format!("invalid data ({error})"));
    let is_shallow =
        Message::Model.is_within_depth(Fields::new(&mut make_reader(), None), MAX_DEPTH).map_err(convert_error)?;
    require!(is_shallow, "file", "at most {MAX_DEPTH} levels of nested messages", "more");
    let model = ModelProto::decode(make_reader()).map_err(convert_error)?;
    // The operator sets follow the graph, so a file that ends between two of the graph's fields has none.
    let graph = model.graph.filter(|_| !model.opset_import.is_empty());
    graph.ok_or_else(|| make_error("no graph or no operator set".into()))
}

fn convert_sizes(name: &str, values: &[i64]) -> Result<Vec<usize>> {
    let sizes: Result<_, _> = values.iter().map(|&value| usize::try_from(value)).collect();
    sizes.map_err(|_| Error::argument(name, "non-negative integers", format!("{values:?}")))
}

pub(super) fn decode_initializer(name: &str, initializer: &TensorProto) -> Result<Tensor> {
    require!(initializer.external_data.is_empty(), "{name}", "values in the ONNX file", "external data");
    let shape = convert_sizes(name, &initializer.dims)?;
    let raw_data = initializer.raw_data.as_ref().map(|bytes| bytes.borrow());
    let tensor = match (initializer.data_type.unwrap_or(DataType(0)), raw_data) {
        (DataType::FLOAT16, Some(bytes)) => {
            Tensor::from_vec(bytes.as_chunks().0.iter().copied().map(f16::from_le_bytes).collect(), &shape)
        }
        (DataType::FLOAT16, None) => {
            Tensor::from_vec(initializer.int32_data.iter().map(|&bits| f16::from_bits(bits as u16)).collect(), &shape)
        }
        (DataType::FLOAT, Some(bytes)) => {
            Tensor::from_vec(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(), &shape)
        }
        (DataType::FLOAT, None) => Tensor::from_vec(initializer.float_data.clone(), &shape),
        (data_type, _) => return Err(Error::argument(name, "FLOAT16 or FLOAT values", data_type)),
    };
    tensor.map_err(|error| error.with_prefix(name))
}

/// The attributes of a node. An absent list or string is empty.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub &'a NodeProto);

impl<'a> Attributes<'a> {
    fn find(self, name: &str) -> Option<&'a AttributeProto> {
        self.0.attribute.iter().find(|attribute| attribute.name.as_deref() == Some(name))
    }

    pub fn get_integer(self, name: &str) -> Option<i64> {
        self.find(name)?.i
    }

    pub fn get_float(self, name: &str) -> Option<f32> {
        self.find(name)?.f
    }

    pub fn get_floats(self, name: &str) -> Option<&'a [f32]> {
        Some(&self.find(name)?.floats)
    }

    pub fn is_set(self, name: &str) -> bool {
        self.get_integer(name).is_some_and(|value| value != 0)
    }

    pub fn get_string(self, name: &str) -> &'a str {
        self.find(name).and_then(|attribute| attribute.s.as_deref()).unwrap_or_default()
    }

    pub fn get_integers(self, name: &str) -> &'a [i64] {
        self.find(name).map_or(&[], |attribute| &attribute.ints)
    }

    pub fn get_sizes(self, name: &str) -> Result<Vec<usize>> {
        convert_sizes(name, self.get_integers(name))
    }
}
