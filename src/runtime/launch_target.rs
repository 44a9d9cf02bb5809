//! The destination of the work that ops enqueue.

use super::{KernelCollector, Stream, device::Gpu, graph_builder::GraphBranch};
use crate::base::{Error, Result};

/// An ordered queue of GPU work. Only the engine and `ops::prepare` create targets that are not streams.
#[derive(Clone, PartialEq)]
pub(crate) enum LaunchTarget {
    /// The driver executes the work.
    Stream(Stream),
    /// Launches only record their kernel, and no memory is accessed.
    DryRun(KernelCollector),
    /// Each operation becomes a node of a graph.
    GraphBranch(GraphBranch),
}

impl LaunchTarget {
    pub fn gpu(&self) -> &'static Gpu {
        match self {
            Self::Stream(stream) => stream.gpu,
            Self::DryRun(collector) => collector.gpu,
            Self::GraphBranch(branch) => branch.gpu,
        }
    }

    /// Returns the stream, or an error that names `operation` if the target is not a stream.
    pub fn require_stream(&self, operation: &str) -> Result<&Stream> {
        let mode = match self {
            Self::Stream(stream) => return Ok(stream),
            Self::DryRun(_) => "during a dry run",
            Self::GraphBranch(_) => "while a CUDA graph is being built",
        };
        Err(Error::Framework(format!("cannot {operation} {mode}")))
    }

    /// Makes subsequent work on this target wait for the work already enqueued on `other`, without blocking the host.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        match (self, other) {
            (Self::DryRun(_), Self::DryRun(_)) => Ok(()),
            (Self::GraphBranch(branch), Self::GraphBranch(other)) => {
                branch.add_dependencies(other);
                Ok(())
            }
            _ => self.require_stream("wait for a stream")?.wait_for(other.require_stream("make a stream wait")?),
        }
    }

    /// Blocks until all enqueued work has completed. Returns an error if the target is not a stream.
    pub fn synchronize(&self) -> Result<()> {
        self.require_stream("synchronize a stream")?.synchronize()
    }
}
