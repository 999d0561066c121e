#pragma once

#include "core/arithmetic.h"
#include "core/delta_rule.h"
#include "device/call_reader.h"

// core/delta_rule.h has the mathematics.
namespace sennit::operands {

/// The tokens of one chunk, for one head of the values.
struct DeltaChunk {
  std::int64_t index;  ///< when the chunks of all sequences are counted through
  std::int64_t first_row;
  int rows, head;
};

template <class T>
struct DeltaRuleInputs {
  explicit DeltaRuleInputs(CallReader& call)
      : q(call.input<T>("q")),
        k(call.input<T>("k", like(q))),
        v(call.input<T>("v", {q.rows, kAny})),
        log_decay(call.input<float>("log_decay", {q.rows, kAny})),
        beta(call.input<float>("beta", like(log_decay))),
        scale(call.attribute<float>("scale")),
        length(call.attribute("seq_len")),
        dim(call.attribute<int>("head_dim")),
        heads(static_cast<int>(beta.cols)) {
    call.require(length > 0 && q.rows % length == 0, "whole sequences");
    call.require(dim > 0 && dim <= kMostDeltaHeadDim && q.cols > 0 && q.cols % dim == 0 &&
                     heads > 0 && v.cols % heads == 0 && heads % (q.cols / dim) == 0,
                 "whole heads, in equal groups for each head of the keys");
    value_dim = static_cast<int>(v.cols / heads);
    group = heads / static_cast<int>(q.cols / dim);
    sequences = q.rows / length;
    chunks = ceil_div(length, kDeltaChunk);
  }

  Extent of_states() const { return {sequences * chunks * dim, v.cols}; }
  Extent of_inverses() const { return {q.rows, std::int64_t{heads} * kDeltaChunk}; }

  SENNIT_PORTABLE DeltaChunk chunk(std::int64_t index, int head) const {
    const std::int64_t start = index % chunks * kDeltaChunk, left = length - start;
    return {index, index / chunks * length + start,
            static_cast<int>(left < kDeltaChunk ? left : kDeltaChunk), head};
  }

  // A chunk's part of a matrix that is shaped like k, like v, like beta, like the states and like
  // the inverses.
  SENNIT_PORTABLE Matrix<T> keys_in(const Matrix<T>& all, const DeltaChunk& at) const {
    return all.block(at.first_row, std::int64_t{at.head / group} * dim, at.rows, dim);
  }
  SENNIT_PORTABLE Matrix<T> values_in(const Matrix<T>& all, const DeltaChunk& at) const {
    return all.block(at.first_row, std::int64_t{at.head} * value_dim, at.rows, value_dim);
  }
  SENNIT_PORTABLE Matrix<float> gates_in(const Matrix<float>& all, const DeltaChunk& at) const {
    return all.block(at.first_row, at.head, at.rows, 1);
  }
  SENNIT_PORTABLE Matrix<T> state_in(const Matrix<T>& all, const DeltaChunk& at) const {
    return all.block(at.index * dim, std::int64_t{at.head} * value_dim, dim, value_dim);
  }
  SENNIT_PORTABLE Matrix<T> inverse_in(const Matrix<T>& all, const DeltaChunk& at) const {
    return all.block(at.first_row, std::int64_t{at.head} * kDeltaChunk, at.rows, kDeltaChunk);
  }

  Matrix<T> q, k, v;
  Matrix<float> log_decay, beta;
  float scale;
  std::int64_t length, sequences = 0, chunks = 0;
  int dim, heads, value_dim = 0;
  int group = 0;  ///< the heads of the values that share a head of the keys
};

template <class T>
struct DeltaRule : DeltaRuleInputs<T> {
  explicit DeltaRule(CallReader& call)
      : DeltaRuleInputs<T>(call),
        first_state(call.optional_input<T>("first_state", {this->dim, this->v.cols})),
        o(call.output<T>("o", like(this->v))),
        states(call.output<T>("states", this->of_states())),
        deltas(call.output<T>("deltas", like(this->v))),
        inverses(call.output<T>("inverses", this->of_inverses())),
        last_state(call.optional_output<T>("last_state", {this->dim, this->v.cols})) {
    call.require(!first_state == !last_state && (!first_state || this->sequences == 1),
                 "both states, of one sequence, or neither");
  }

  /// A head's part of either of those.
  SENNIT_PORTABLE Matrix<T> head_in(const Matrix<T>& state, int head) const {
    return this->state_in(state, {0, 0, 0, head});
  }

  Matrix<T> first_state, o, states, deltas, inverses, last_state;
};

template <class T>
struct DeltaRuleBackward : DeltaRuleInputs<T> {
  explicit DeltaRuleBackward(CallReader& call)
      : DeltaRuleInputs<T>(call),
        d_o(call.input<T>("do", like(this->v))),
        states(call.input<T>("states", this->of_states())),
        deltas(call.input<T>("deltas", like(this->v))),
        inverses(call.input<T>("inverses", this->of_inverses())),
        dq(call.output<T>("dq", like(this->q))),
        dk(call.output<T>("dk", like(this->k))),
        dv(call.output<T>("dv", like(this->v))),
        dlog_decay(call.output<float>("dlog_decay", like(this->beta))),
        dbeta(call.output<float>("dbeta", like(this->beta))),
        dstates(call.output<T>("dstates", like(states))) {}

  Matrix<T> d_o, states, deltas, inverses, dq, dk, dv;
  Matrix<float> dlog_decay, dbeta;
  Matrix<T> dstates;  ///< scratch, for a back end that takes the chunks side by side
};

}  // namespace sennit::operands
