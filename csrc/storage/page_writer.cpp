#include "storage/page_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace sennit {

PageWriter::PageWriter(const std::string& path)
    : file_(File::create_direct(path)), buffer_(pages_.take(2 * kLeastUncopied)) {}

void PageWriter::append(Bytes bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  if (std::ssize(bytes) < kLeastUncopied || (address - size()) % kDirectAlignment != 0) {
    return gather(bytes);
  }
  const std::int64_t head = round_up(size(), kDirectAlignment) - size();
  const std::int64_t tail = (std::ssize(bytes) - head) % kDirectAlignment;
  const Bytes pages = bytes.subspan(head, bytes.size() - head - tail);
  gather(bytes.first(head));
  flush();
  file_.write(written_, pages);
  written_ += std::ssize(pages);
  gather(bytes.last(tail));
}

void PageWriter::finish() {
  flush();
  file_.finish();
}

void PageWriter::gather(Bytes bytes) {
  while (!bytes.empty()) {
    if (gathered_ == std::ssize(buffer_)) flush();
    const std::int64_t count = std::min(std::ssize(bytes), std::ssize(buffer_) - gathered_);
    std::memcpy(&buffer_[gathered_], bytes.data(), count);
    gathered_ += count;
    bytes = bytes.subspan(count);
  }
}

void PageWriter::flush() {
  file_.write(written_, buffer_.first(gathered_));
  written_ += std::exchange(gathered_, 0);
}

}  // namespace sennit
