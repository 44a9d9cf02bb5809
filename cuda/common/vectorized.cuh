// Loads and stores of VECTOR_SIZE consecutive `Element`s, for kernels that assign one thread to each vector of a row.
#pragma once
#include "common/convert.cuh"
#include "common/math.cuh"
#include "common/thread.cuh"

using StorageVector = Vector<Element, VECTOR_SIZE>;
using AccumulatorVector = Vector<Accum, VECTOR_SIZE>;
using RawVector = RawBytes<sizeof(StorageVector)>;
static_assert(sizeof(RawVector) == sizeof(StorageVector), "a vector must move in one access");

DEVICE StorageVector load_vector(const StorageVector* pointer) {
    return bit_cast<StorageVector>(*reinterpret_cast<const RawVector*>(pointer));
}

// Loads with the evict-first policy, for data that is not read again.
DEVICE StorageVector load_streaming(const StorageVector* pointer) {
    return bit_cast<StorageVector>(__ldcs(reinterpret_cast<const RawVector*>(pointer)));
}

DEVICE AccumulatorVector load_accumulator(const StorageVector* pointer) { return to_accumulator(load_vector(pointer)); }

DEVICE void store_accumulator(StorageVector* pointer, const AccumulatorVector& values) {
    *reinterpret_cast<RawVector*>(pointer) = bit_cast<RawVector>(from_accumulator<Element>(values));
}
