#include "data/samples.h"

#include "core/error.h"
#include "core/random.h"
#include "data/shuffle.h"
#include "data/token_file.h"

namespace sennit {

Samples::Samples(const std::string& path, int seq_len, std::optional<std::uint64_t> shuffle_seed)
    : file_(std::make_shared<TokenFile>(path)), seq_len_(seq_len), shuffle_seed_(shuffle_seed) {
  expect(seq_len > 0, "a sample has tokens");
  if (per_epoch() == 0) {
    refuse("{} has {} tokens, too few for one sample of {} + 1; add data, or lower data.seq_len",
           file_->path(), file_->size(), seq_len);
  }
}

std::int64_t Samples::per_epoch() const { return (file_->size() - 1) / seq_len_; }

std::uint64_t Samples::fingerprint() const { return file_->fingerprint(); }

std::int64_t Samples::first_token(std::int64_t position) const {
  expect(position >= 0, "a sample's position is not negative");
  const std::int64_t samples = per_epoch(), epoch = position / samples;
  std::int64_t sample = position % samples;
  if (shuffle_seed_) {
    const random::Key key = random::fold(random::fold(*shuffle_seed_, "sample order"), epoch);
    sample = shuffled(key, samples, sample);
  }
  return sample * seq_len_;
}

void Samples::read(std::int64_t position, std::int64_t vocabulary,
                   std::span<std::int32_t> tokens) const {
  expect(std::ssize(tokens) - 1 == seq_len_, "a sample has seq_len + 1 tokens");
  file_->read(first_token(position), vocabulary, tokens);
}

}  // namespace sennit
