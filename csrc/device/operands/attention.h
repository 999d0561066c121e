#pragma once

#include <cstdint>

#include "device/operands/dropout_site.h"

namespace sennit::operands {

/// How far back attention looks: to the start of a sequence, of a document, or of a window.
class Reach {
 public:
  /// Takes the call's next input, which is `positions`.
  Reach(CallReader& call, std::int64_t rows)
      : positions_(call.optional_input<std::int32_t>("positions", {rows, 1})),
        length_(call.attribute<int>("seq_len")),
        window_(call.attribute<int>("window")) {
    call.require(window_ >= 0, "a 'window' that is not negative");
    if (window_ == 0) window_ = length_;
  }

  bool has_documents() const { return static_cast<bool>(positions_); }
  bool has_window() const { return window_ < length_; }

  /// The first key that a query sees, which never falls as the query rises. A query past the end of
  /// its sequence counts as the last.
  SENNIT_PORTABLE int first_key(std::int64_t sequence, std::int64_t query) const {
    const int own = query < length_ ? static_cast<int>(query) : length_ - 1;
    int before = own < window_ ? own : window_ - 1;
    if (positions_) {
      const int position = *positions_[sequence * length_ + own];
      if (position >= 0 && position < before) before = position;
    }
    return own - before;
  }

 private:
  Matrix<std::int32_t> positions_;
  int length_, window_;
};

/// What both passes know besides their matrices. Sizes are `int`, which GPUs divide much faster.
struct AttentionSettings {
  /// Takes the call's next inputs, which are `key` and `positions`.
  AttentionSettings(CallReader& call, Extent q, Extent k)
      : dropout(call, call.optional_input<std::int32_t>("key", {1, 2})),
        reach(call, q.rows),
        length(call.attribute<int>("seq_len")),
        dim(call.attribute<int>("head_dim")),
        scale(call.attribute<float>("scale")),
        first_row(call.attribute("first_row")),
        first_head(call.attribute("first_head")) {
    call.require(length > 0 && q.rows % length == 0, "whole sequences");
    call.require(dim > 0 && q.cols % dim == 0 && k.cols % dim == 0, "whole heads");
    call.require(k.cols > 0 && q.cols % k.cols == 0, "equally many query heads for each KV head");
    sequences = static_cast<int>(q.rows / length);
    heads = static_cast<int>(q.cols / dim);
    group = static_cast<int>(q.cols / k.cols);
  }

  SENNIT_PORTABLE random::Key mask_key(std::int64_t head, std::int64_t row) const {
    return random::fold(random::fold(dropout.key(), first_head + head), first_row + row);
  }

  DropoutSite dropout;
  Reach reach;
  int length, dim, sequences, heads;
  int group;  ///< the query heads of one KV head
  float scale;
  std::int64_t first_row, first_head;
};

template <class T>
struct Attention {
  explicit Attention(CallReader& call)
      : q(call.input<T>("q")),
        k(call.input<T>("k", {q.rows, kAny})),
        v(call.input<T>("v", like(k))),
        o(call.output<T>("o", like(q))),
        settings(call, like(q), like(k)),
        statistics(call.output<float>("statistics", {q.rows, settings.heads})) {}

  Matrix<T> q, k, v, o;
  AttentionSettings settings;
  Matrix<float> statistics;
};

template <class T>
struct AttentionBackward {
  explicit AttentionBackward(CallReader& call)
      : dout(call.input<T>("do")),
        q(call.input<T>("q", like(dout))),
        k(call.input<T>("k", {q.rows, kAny})),
        v(call.input<T>("v", like(k))),
        o(call.input<T>("o", like(q))),
        statistics(call.input<float>("statistics", {q.rows, kAny})),
        settings(call, like(q), like(k)),
        dq(call.output<T>("dq", like(q))),
        dk(call.output<T>("dk", like(k))),
        dv(call.output<T>("dv", like(k))) {
    call.require(statistics.cols == settings.heads, "a column of 'statistics' for each head");
  }

  Matrix<T> dout, q, k, v, o;
  Matrix<float> statistics;
  AttentionSettings settings;
  Matrix<T> dq, dk, dv;
};

}  // namespace sennit::operands
