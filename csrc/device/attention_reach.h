#pragma once

#include <cstdint>

#include "device/call_reader.h"

namespace sennit {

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

}  // namespace sennit
