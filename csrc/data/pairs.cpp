#include "data/pairs.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "data/conversations.h"

namespace sennit {
namespace {

class PairSource final : public Source {
 public:
  PairSource(const std::string& path, std::shared_ptr<const ConversationFile> file, int seq_len,
             std::shared_ptr<const References> references)
      : file_(std::move(file)),
        packed_(open_conversations(path, file_, seq_len, true)),
        references_(std::move(references)) {}

  const std::string& path() const override { return packed_->path(); }
  std::int64_t samples() const override { return packed_->samples(); }
  std::uint64_t fingerprint() const override { return packed_->fingerprint(); }
  std::string describe() const override { return packed_->describe(); }
  std::string locate(std::int64_t index) const override {
    return fmt::format("pair {} of {}", index, path());
  }

  void read(std::int64_t index, std::int64_t vocabulary, const Sample& sample) const override {
    packed_->read(index, vocabulary, sample);
  }

  bool read_column(std::string_view name, std::int64_t index,
                   std::span<float> values) const override {
    for (const int side : {0, 1}) {
      if (name == kAnswerColumns[side]) {
        mark_answer(index, side, values);
        return true;
      }
      if (name == kReferenceColumns[side]) {
        std::ranges::fill(values, references_->at(fingerprint()).at(index)[side]);
        return true;
      }
    }
    return false;
  }

 private:
  void mark_answer(std::int64_t index, int side, std::span<float> values) const {
    const std::span<const Range> pair = file_->inputs_of(index);
    expect(pair.size() == 2, "conversations were packed in pairs");
    std::ranges::fill(values, 0.0F);
    std::ranges::copy(file_->is_answer().subspan(pair[side].begin + 1, pair[side].size()),
                      values.begin() + side * pair[0].size());
  }

  std::shared_ptr<const ConversationFile> file_;
  std::shared_ptr<const Source> packed_;
  std::shared_ptr<const References> references_;
};

}  // namespace

std::shared_ptr<const Source> open_pairs(const std::string& path,
                                         std::shared_ptr<const ConversationFile> file, int seq_len,
                                         std::shared_ptr<const References> references) {
  return std::make_shared<PairSource>(path, std::move(file), seq_len, std::move(references));
}

}  // namespace sennit
