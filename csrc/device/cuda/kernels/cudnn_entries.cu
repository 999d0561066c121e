// cuDNN's graph has a fixed number of entries, and a micro-batch any number of documents:
//
//   too many   | doc | doc | doc | doc |  doc   doc   doc     our own kernel takes the rest
//   too few    | doc | doc | doc        |||                   spare entries are empty,
//              | doc | doc |.|.|.|   doc                      or each takes one row of the rest
//
// What a spare entry makes of its row is wrong, and our kernel overwrites it.
#include "device/cuda/cudnn_entries.h"
#include "device/cuda/kernels/common.cuh"

namespace sennit::cuda {
namespace {

using operands::AttentionSettings;

/// Calls `visit(first query)` for a sequence's documents, from the last to the first. A position
/// says where its document began, so this reads one number for each.
template <class Visit>
__device__ void walk_documents(const AttentionSettings& p, int sequence, Visit visit) {
  for (int end = p.length; end > 0;) {
    const int first = p.mask.document_start(sequence, end - 1) - p.mask.query_offset;
    end = first > 0 ? first : 0;
    visit(end);
  }
}

/// Writes the first row of as many documents as there are entries, and of one more, with a thread
/// for each sequence. Returns the number of all documents.
__device__ int find_first_rows(const AttentionSettings& p, const CudnnEntries& entries) {
  __shared__ int counts[kThreads];
  int total = 0;
  for (int first = 0; first < p.sequences; first += kThreads) {
    const int sequence = first + threadIdx.x;
    int count = 0;
    if (sequence < p.sequences) walk_documents(p, sequence, [&](int) { ++count; });
    counts[threadIdx.x] = count;
    __syncthreads();
    int index = 0;
    for (int other = 0; other < kThreads; ++other) {
      total += counts[other];
      if (other == threadIdx.x) index = total;
    }
    if (sequence < p.sequences) {
      walk_documents(p, sequence, [&](int query) {
        if (--index <= entries.count) entries.first_rows[index] = sequence * p.length + query;
      });
    }
    if (threadIdx.x == 0 && first + kThreads >= p.sequences && total <= entries.count) {
      entries.first_rows[total] = p.sequences * p.length;
    }
    __syncthreads();
  }
  return total;
}

/// One block.
__global__ void __launch_bounds__(kThreads)
    fill_entries(AttentionSettings p, CudnnEntries entries, bool allows_empty_entries) {
  const int rows = p.sequences * p.length, documents = find_first_rows(p, entries);

  // A document gets an entry if that leaves a row for each entry after it.
  const int spare_rows = allows_empty_entries ? 0 : 1;
  int whole = 0;
  for (int e = threadIdx.x; e < entries.count && e < documents; e += kThreads) {
    whole += entries.first_rows[e + 1] + (entries.count - e - 1) * spare_rows <= rows ? 1 : 0;
  }
  whole = join_block(whole, Plus{});
  const int rest = entries.first_rows[whole];
  for (int e = whole + 1 + threadIdx.x; e <= entries.count; e += kThreads) {
    entries.first_rows[e] = rest + (e - whole) * spare_rows;
  }
  __syncthreads();

  const auto own_key = [&](int row) {
    return int64_t{row / p.length} * p.key_length + p.mask.last_key(row % p.length);
  };
  const auto first_key = [&](int row) {
    const int64_t start = int64_t{row / p.length} * p.key_length;
    return row == rows ? start : start + p.mask.document_start(row / p.length, row % p.length);
  };
  for (int e = threadIdx.x; e <= entries.count; e += kThreads) {
    const int row = entries.first_rows[e];
    const int64_t key = e < whole || row == rows ? first_key(row) : own_key(row);
#pragma unroll
    for (const CudnnEntries::Offsets& of : entries.offsets) {
      if (of.elements != nullptr) of.elements[e] = (of.of_keys ? key : row) * of.stride;
    }
    if (e == entries.count) break;
    const int queries = entries.first_rows[e + 1] - row;
    entries.query_lengths[e] = queries;
    entries.key_lengths[e] = queries > 0 ? static_cast<int>(own_key(row) + queries - key) : 0;
  }
  if (threadIdx.x == 0) *entries.done = {rest};
}

/// Calls `body(ours, index of theirs)` for each of cuDNN's statistics. `ours` is null for a
/// position beyond its entry's end.
template <class Body>
Work for_statistics(Matrix<float> ours, const CudnnEntries& entries, int64_t length, Body body) {
  const std::int32_t* first_rows = entries.first_rows;
  const Packs<1> all(Extent{entries.count * ours.cols, length});
  return for_packs(all, [=] __device__(Pack<1> at) {
    const int64_t entry = at.row / ours.cols, head = at.row % ours.cols;
    const int64_t row = (first_rows != nullptr ? first_rows[entry] : entry * length) + at.col;
    const bool exists = first_rows == nullptr || row < first_rows[entry + 1];
    body(exists ? ours[row] + head : nullptr, at.row * length + at.col);
  });
}

struct Spread {
  /// The backward pass has whole sequences for entries, so every position exists.
  __device__ void operator()(const float* ours, int64_t index) const { theirs[index] = *ours; }
  float* theirs;
};

struct Collect {
  __device__ void operator()(float* ours, int64_t index) const {
    if (ours != nullptr) *ours = theirs[index];
  }
  const float* theirs;
};

}  // namespace

void list_documents(const Queue& queue, const AttentionSettings& settings,
                    const CudnnEntries& entries, bool allows_empty_entries) {
  launch(queue, 1, fill_entries, settings, entries, allows_empty_entries);
}

void spread_statistics(const Queue& queue, Matrix<float> ours, const CudnnEntries& entries,
                       int64_t length, float* theirs) {
  for_statistics(ours, entries, length, Spread{theirs})(queue);
}

void collect_statistics(const Queue& queue, Matrix<float> ours, const CudnnEntries& entries,
                        int64_t length, const float* theirs) {
  for_statistics(ours, entries, length, Collect{theirs})(queue);
}

}  // namespace sennit::cuda
