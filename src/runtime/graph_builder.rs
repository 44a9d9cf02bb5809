//! Explicit construction of a CUDA graph from the work that ops enqueue.
//!
//! Stream capture would produce the same graph, but a device synchronization on another thread invalidates a capture,
//! and that synchronization fails too.

use std::{
    ptr::{null, null_mut},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::sys;
use rustc_hash::FxHashMap;

use super::{Graph, LaunchTarget, device::Gpu, driver};
use crate::base::Result;

/// A graph under construction. `tail_nodes[i]` has the dependencies of the next node on branch `i`.
struct GraphBuilder {
    graph: Graph,
    tail_nodes: Vec<Vec<sys::CUgraphNode>>,
    /// The branch of each kernel that allows an early launch. An edge between two on one branch is programmatic.
    early_nodes: FxHashMap<sys::CUgraphNode, usize>,
}

// SAFETY: the nodes belong to the graph, which any thread may use.
unsafe impl Send for GraphBuilder {}

/// One branch of a graph. Each enqueued operation becomes a node that depends on the branch's tail nodes.
#[derive(Clone)]
pub(crate) struct GraphBranch {
    pub(super) gpu: &'static Gpu,
    builder: Arc<Mutex<GraphBuilder>>,
    index: usize,
}

impl Graph {
    /// Builds a graph for `gpu` from the work that `record` enqueues on `branch_count` branches. `record` must not
    /// synchronize them, allocate from the memory pool, or use a tensor with pending accesses on a stream.
    pub fn build<T>(
        gpu: &'static Gpu,
        branch_count: usize,
        record: impl FnOnce(&[LaunchTarget]) -> Result<T>,
    ) -> Result<(Self, T)> {
        let _guard = gpu.make_current()?;
        let builder = Arc::new(Mutex::new(GraphBuilder {
            graph: Self::empty(gpu)?,
            tail_nodes: vec![Vec::new(); branch_count],
            early_nodes: FxHashMap::default(),
        }));
        let make_branch = |index| LaunchTarget::GraphBranch(GraphBranch { gpu, builder: builder.clone(), index });
        let output = record(&(0..branch_count).map(make_branch).collect::<Vec<_>>())?;
        let mut graph = std::mem::replace(&mut lock_builder(&builder).graph, Self::empty(gpu)?);
        graph.instantiate().map(|()| (graph, output))
    }
}

fn lock_builder(builder: &Mutex<GraphBuilder>) -> MutexGuard<'_, GraphBuilder> {
    builder.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PartialEq for GraphBranch {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.builder, &other.builder) && self.index == other.index
    }
}

impl GraphBranch {
    /// Makes this branch's next node depend on the tail nodes of `other`, a branch of the same builder.
    pub fn add_dependencies(&self, other: &Self) {
        let tail_nodes = &mut lock_builder(&self.builder).tail_nodes;
        for node in tail_nodes[other.index].clone() {
            if !tail_nodes[self.index].contains(&node) {
                tail_nodes[self.index].push(node);
            }
        }
    }

    /// Returns the graph of all nodes so far. Subsequent work on any branch starts a new graph.
    pub fn finish_graph(&self) -> Result<Graph> {
        let (_guard, mut builder) = (self.gpu.make_current()?, lock_builder(&self.builder));
        let mut graph = std::mem::replace(&mut builder.graph, Graph::empty(self.gpu)?);
        builder.tail_nodes.iter_mut().for_each(Vec::clear);
        builder.early_nodes.clear();
        graph.instantiate().map(|()| graph)
    }

    /// `add_node` receives an out pointer for the new node, the graph, the dependencies and their count.
    fn append_node(
        &self,
        allows_early_launch: bool,
        add_node: impl FnOnce(*mut sys::CUgraphNode, sys::CUgraph, *const sys::CUgraphNode, usize) -> Result<()>,
    ) -> Result<()> {
        let (GraphBuilder { graph, tail_nodes, early_nodes }, mut node) =
            (&mut *lock_builder(&self.builder), null_mut());
        let (early_dependencies, dependencies): (Vec<_>, Vec<_>) = tail_nodes[self.index]
            .iter()
            .partition(|&tail| allows_early_launch && early_nodes.get(tail) == Some(&self.index));
        add_node(
            &mut node,
            graph.raw(),
            if dependencies.is_empty() { null() } else { dependencies.as_ptr() },
            dependencies.len(),
        )?;
        for dependency in early_dependencies {
            // SAFETY: both nodes are kernels of `graph`, and each pointer is to one live value.
            unsafe {
                driver::add_graph_edges(graph.raw(), &dependency, &node, &driver::GraphEdgeData::PROGRAMMATIC, 1)
            }?;
        }
        early_nodes.extend(allows_early_launch.then_some((node, self.index)));
        tail_nodes[self.index] = vec![node];
        Ok(())
    }

    /// # Safety
    /// `parameters` must describe a loaded kernel, with a pointer to a value for each of its parameters. With
    /// `allows_early_launch`, the kernel must follow the rules of `cuda/ptx/grid_dependency.cuh`.
    pub unsafe fn add_kernel(
        &self,
        parameters: &driver::KernelNodeParameters,
        allows_early_launch: bool,
    ) -> Result<()> {
        let allows_early_launch = allows_early_launch && driver::supports_edge_data();
        // SAFETY: the caller guarantees that `parameters` has a loaded kernel and valid argument pointers.
        self.append_node(allows_early_launch, |node, graph, dependencies, dependency_count| unsafe {
            driver::add_kernel_node(node, graph, dependencies, dependency_count, parameters)
        })
    }

    pub fn add_memset(&self, destination: u64, byte: u8, byte_count: usize) -> Result<()> {
        let (value, context) = (byte.into(), self.gpu.context()?.cu_ctx());
        let parameters = sys::CUDA_MEMSET_NODE_PARAMS {
            dst: destination,
            pitch: byte_count,
            value,
            elementSize: 1,
            width: byte_count,
            height: 1,
        };
        // SAFETY: `dependencies` are nodes of `graph`, and no memory is accessed until the graph is launched.
        self.append_node(false, |node, graph, dependencies, dependency_count| unsafe {
            Ok(sys::cuGraphAddMemsetNode(node, graph, dependencies, dependency_count, &parameters, context).result()?)
        })
    }

    pub fn add_memcpy(&self, source: u64, destination: u64, byte_count: usize) -> Result<()> {
        let (device, context) = (sys::CUmemorytype::CU_MEMORYTYPE_DEVICE, self.gpu.context()?.cu_ctx());
        #[rustfmt::skip]
        let parameters = sys::CUDA_MEMCPY3D {
            srcMemoryType: device, srcDevice: source, srcPitch: 0, srcHeight: 0,
            srcHost: null(), srcArray: null_mut(),
            dstMemoryType: device, dstDevice: destination, dstPitch: 0, dstHeight: 0,
            dstHost: null_mut(), dstArray: null_mut(),
            srcXInBytes: 0, srcY: 0, srcZ: 0, srcLOD: 0, reserved0: null_mut(),
            dstXInBytes: 0, dstY: 0, dstZ: 0, dstLOD: 0, reserved1: null_mut(),
            WidthInBytes: byte_count, Height: 1, Depth: 1,
        };
        // SAFETY: `dependencies` are nodes of `graph`, and no memory is accessed until the graph is launched.
        self.append_node(false, |node, graph, dependencies, dependency_count| unsafe {
            Ok(sys::cuGraphAddMemcpyNode(node, graph, dependencies, dependency_count, &parameters, context).result()?)
        })
    }
}
