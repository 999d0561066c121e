#pragma once

#include <cstdint>

#include "device/call_reader.h"

namespace sennit::operands {

template <class T>
struct Logsumexp {
  explicit Logsumexp(CallReader& call)
      : logits(call.input<T>("logits")), y(call.output<float>("y", {logits.rows, 1})) {}

  Matrix<T> logits;
  Matrix<float> y;
};

template <class T>
struct CrossEntropy {
  explicit CrossEntropy(CallReader& call)
      : logits(call.input<T>("logits")),
        targets(call.input<std::int32_t>("targets", {logits.rows, 1})),
        parts(call.input<float>("parts", {kAny, 1})),
        loss(call.output<float>("loss", like(targets))),
        lse(call.output<float>("lse", like(targets))),
        first_id(call.attribute("first_id")) {
    call.require(loss.rows == 0 || (parts.rows >= loss.rows && parts.rows % loss.rows == 0),
                 "'parts' to stack whole slices");
  }

  Matrix<T> logits;
  Matrix<std::int32_t> targets;
  Matrix<float> parts, loss, lse;
  std::int64_t first_id;
};

template <class T>
struct CrossEntropyBackward {
  explicit CrossEntropyBackward(CallReader& call)
      : dloss(call.input<float>("dloss", {kAny, 1})),
        logits(call.input<T>("logits", {dloss.rows, kAny})),
        targets(call.optional_input<std::int32_t>("targets", like(dloss))),
        lse(call.optional_input<float>("lse", like(dloss))),
        dlogits(call.output<T>("dlogits", like(logits))),
        loss(call.optional_output<float>("loss", like(dloss))),
        first_id(call.attribute("first_id")) {
    call.require(!lse != !loss, "to be given 'lse', or else to give 'loss'");
  }

  /// The column of a row's target, which is outside `logits` if they do not hold it.
  SENNIT_PORTABLE std::int64_t hot_column(std::int64_t row) const {
    return targets ? *targets[row] - first_id : -1;
  }
  /// A row whose target does not count has a loss of 0, whatever its logits are.
  SENNIT_PORTABLE float weight(std::int64_t row) const {
    return targets && *targets[row] < 0 ? 0 : *dloss[row];
  }

  Matrix<float> dloss;
  Matrix<T> logits;
  Matrix<std::int32_t> targets;
  Matrix<float> lse;
  Matrix<T> dlogits;
  Matrix<float> loss;
  std::int64_t first_id;
};

/// Sums are in fp64 and in the order of the rows, so every back end gives the same bits.
struct DocumentSum {
  explicit DocumentSum(CallReader& call)
      : x(call.input<float>("x", {kAny, 1})),
        positions(call.optional_input<float>("positions", like(x))),
        y(call.output<float>("y", like(x))),
        length(call.attribute("seq_len")) {
    call.require(length > 0 && x.rows % length == 0, "whole sequences");
  }

  SENNIT_PORTABLE bool starts_document(std::int64_t row) const {
    return row % length == 0 || (positions && *positions[row] == 0);
  }

  /// Does nothing unless a document starts at this row.
  SENNIT_PORTABLE void sum_from(std::int64_t first) const {
    if (!starts_document(first)) return;
    double sum = *x[first];
    std::int64_t end = first + 1;
    for (; !starts_document(end); ++end) sum += *x[end];
    for (std::int64_t row = first; row < end; ++row) *y[row] = static_cast<float>(sum);
  }

  Matrix<float> x, positions, y;
  std::int64_t length;
};

}  // namespace sennit::operands
