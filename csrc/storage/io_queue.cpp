#include "storage/io_queue.h"

#include <liburing.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "storage/file.h"

namespace sennit {
namespace {

class UringQueue final : public IoQueue {
 public:
  UringQueue() {
    if (const int status = io_uring_queue_init(kDepth, &ring_, 0); status < 0) {
      cannot("use", "io_uring", -status);
    }
    // Plain reads and writes came in the same release, 5.6.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) != 0) return;
    io_uring_queue_exit(&ring_);
    cannot("use", "io_uring", ENOSYS);
  }
  ~UringQueue() override { io_uring_queue_exit(&ring_); }

  void run(std::span<IoRequest> requests) override {
    for (IoRequest& request : requests) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_rw(request.writes ? IORING_OP_WRITE : IORING_OP_READ, entry, request.descriptor,
                       request.bytes.data(), request.bytes.size(), request.offset);
      io_uring_sqe_set_data(entry, &request);
    }
    for (std::size_t pending = requests.size(); pending > 0;) {
      const int status = io_uring_submit_and_wait(&ring_, pending);
      if (status < 0 && status != -EINTR && status != -EAGAIN) cannot("use", "io_uring", -status);
      for (io_uring_cqe* done = nullptr; io_uring_peek_cqe(&ring_, &done) == 0; --pending) {
        static_cast<IoRequest*>(io_uring_cqe_get_data(done))->result = done->res;
        io_uring_cqe_seen(&ring_, done);
      }
    }
  }

 private:
  io_uring ring_{};
};

class ThreadQueue final : public IoQueue {
 public:
  ThreadQueue() {
    for (std::thread& worker : workers_) worker = std::thread([this] { serve(); });
  }

  ~ThreadQueue() override {
    Lock lock(mutex_);
    closed_ = true;
    arrived_.notify_all();
    lock.unlock();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(std::span<IoRequest> requests) override {
    Lock lock(mutex_);
    waiting_ = requests;
    pending_ = requests.size();
    arrived_.notify_all();
    ended_.wait(lock, [&] { return pending_ == 0; });
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void serve() {
    Lock lock(mutex_);
    while (true) {
      arrived_.wait(lock, [&] { return closed_ || !waiting_.empty(); });
      if (closed_) return;
      auto& [descriptor, writes, offset, bytes, result] = waiting_.front();
      waiting_ = waiting_.subspan(1);
      lock.unlock();
      result = writes ? ::pwrite(descriptor, bytes.data(), bytes.size(), offset)
                      : ::pread(descriptor, bytes.data(), bytes.size(), offset);
      if (result < 0) result = -errno;
      lock.lock();
      if (--pending_ == 0) ended_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable arrived_, ended_;
  std::span<IoRequest> waiting_;
  std::size_t pending_ = 0;
  bool closed_ = false;
  std::array<std::thread, 8> workers_;
};

}  // namespace

std::unique_ptr<IoQueue> make_uring_queue() { return std::make_unique<UringQueue>(); }
std::unique_ptr<IoQueue> make_thread_queue() { return std::make_unique<ThreadQueue>(); }

}  // namespace sennit
