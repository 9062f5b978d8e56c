// One use of a lane, as frames. This is all the native code that parses what a peer sent.
//
// A frame is a kind, a big-endian length of 4 bytes, and a body. No call blocks: one that can't finish sets
// `awaits_input` or `awaits_output`, and does nothing more in that direction until whoever drives the flow clears it.
#pragma once

#include <atomic>
#include <cstring>
#include <memory>

#include "flow/loans.h"

namespace p2pavg {

constexpr Byte kData = 1, kWait = 2, kLoan = 3;
constexpr int64_t kHeaderSize = 5, kLoanSize = 24;
constexpr int64_t kFrameOverhead = kHeaderSize + Cipher::kTagSize;

// Room for sealed frames. The buffer that was used last is used next, since it is still in the processor's cache.
class FrameBuffers {
 public:
  void add(Byte* buffer) { free_.push_back(buffer); }

  Byte* take() {
    if (free_.empty()) throw std::logic_error("a round has more lanes than it has buffers for");
    Byte* buffer = free_.back();
    free_.pop_back();
    return buffer;
  }

  void give_back(Byte*& buffer) {
    if (buffer) add(std::exchange(buffer, nullptr));
  }

 private:
  std::vector<Byte*> free_;
};

class Wire {
 public:
  // Any thread may read these. Once `ending` is set, the flow has let go, and `problem` says why.
  std::atomic<int64_t> written{0}, arrived{0}, data_sent{0}, data_received{0};
  std::atomic<double> heard{0};  // when a byte last arrived
  std::atomic<Ending> ending{Ending::kNone};
  std::string problem;

  bool awaits_input = false, awaits_output = false;

  // `ahead` was read from the stream already. The cipher may be absent. `peer_pid` is 0 unless it is on this host.
  Wire(std::unique_ptr<ByteStream> stream, std::string ahead, std::unique_ptr<Cipher> cipher, int peer_pid)
      : stream_(std::move(stream)), ahead_(std::move(ahead)), cipher_(std::move(cipher)), peer_pid_(peer_pid) {}

  int descriptor() const { return stream_->descriptor(); }
  Backlog backlog() const { return stream_->backlog(); }

  // Each buffer must hold the largest body that is sent or expected, or a loan, and `kFrameOverhead`.
  void begin(FrameBuffers& buffers, const Loans& loans) {
    if (buffers_) throw std::invalid_argument("a wire serves one use of its lane");
    buffers_ = &buffers;
    loans_ = &loans;
  }

  void end(Ending how, std::string why = "") {
    buffers_->give_back(outgoing_);
    buffers_->give_back(incoming_);
    problem = std::move(why);
    ending = how;
  }

  // Returns whether all that was offered has left.
  bool flush() {
    while (unsent_[0].size + unsent_[1].size > 0) {
      if (awaits_output) return false;
      if (unsent_[0].size == 0) std::swap(unsent_[0], unsent_[1]);
      int64_t count = stream_->send(unsent_[0], unsent_[1]);
      written += count;
      awaits_output = count < unsent_[0].size;
      for (Bytes& piece : unsent_) {
        const int64_t taken = std::min(count, piece.size);
        piece = {piece.data + taken, piece.size - taken};
        count -= taken;
      }
    }
    buffers_->give_back(outgoing_);
    data_sent += std::exchange(offered_, 0);
    return true;
  }

  // These two follow a `flush` that returned true. `data` must keep its bytes until the next one does.
  void offer_wait() { offer(kWait, {note_out_, 0}); }

  void offer_data(Bytes data, bool lend) {
    offered_ = data.size;
    if (!lend) return offer(kData, data);
    const Loan loan = loans_->lend(data);
    Byte* at = note_out_;
    for (uint64_t field : {loan.address, loan.size, loan.seal}) at = put(at, field, 8);
    written += data.size;
    offer(kLoan, {note_out_, kLoanSize});
  }

  // The size of the next frame of data, from 1 to `limit`, or 0 if that isn't known yet. It is the same until `read`
  // returns true. One wait frame is skipped in a call, if the other end may send them.
  int64_t expect(int64_t limit, bool may_wait, double now) {
    if (coming_) return coming_;
    if (!has_header_) {
      if (!fill({header_, kHeaderSize}, now)) return 0;
      has_header_ = true;
    }
    const Byte kind = header_[0];
    const uint64_t size = get(header_ + 1, 4), most = std::max(limit, kLoanSize);
    if (size > most) {
      throw Break{Ending::kDamage,
                  "a frame of " + std::to_string(size) + " bytes is over the limit of " + std::to_string(most)};
    }
    if (kind == kWait && size == 0 && may_wait) {
      read_body({note_in_, 0}, now);
      return 0;
    }
    loan_.reset();
    if (kind == kLoan && size == kLoanSize && peer_pid_) {
      if (!read_body({note_in_, kLoanSize}, now)) return 0;
      loan_ = {get(note_in_, 8), get(note_in_ + 8, 8), get(note_in_ + 16, 8)};
    }
    const uint64_t data = loan_ ? loan_->size : size;
    if ((kind != kData && !loan_) || data == 0 || data > static_cast<uint64_t>(limit)) {
      throw Break{Ending::kDamage, "it sent a frame of kind " + std::to_string(loan_ ? kData : kind) + " and " +
                                       std::to_string(data) + " bytes where data was due"};
    }
    return coming_ = static_cast<int64_t>(data);
  }

  // Returns whether the expected data is all in `into`, which must be the same until then.
  bool read(Byte* into, double now) {
    if (loan_) {
      loans_->borrow(peer_pid_, *loan_, into);
      arrived += coming_;
      heard = now;
    } else if (!read_body({into, coming_}, now)) {
      return false;
    }
    data_received += std::exchange(coming_, 0);
    return true;
  }

 private:
  static Byte* put(Byte* at, uint64_t value, int size) {
    while (size--) *at++ = static_cast<Byte>(value >> 8 * size);
    return at;
  }

  static uint64_t get(const Byte* at, int size) {
    uint64_t value = 0;
    while (size--) value = value << 8 | *at++;
    return value;
  }

  void offer(Byte kind, Bytes body) {
    Byte* header = cipher_ ? outgoing_ = buffers_->take() : header_out_;
    header[0] = kind;
    put(header + 1, body.size, 4);
    if (cipher_) {
      cipher_->seal({header, kHeaderSize}, body, header + kHeaderSize);
      unsent_ = {{{header, kHeaderSize + body.size + Cipher::kTagSize}, {nullptr, 0}}};
    } else {
      unsent_ = {{{header, kHeaderSize}, body}};
    }
  }

  bool read_body(Span<Byte> body, double now) {
    if (cipher_) {
      if (!incoming_) incoming_ = buffers_->take();
      const int64_t size = body.size + Cipher::kTagSize;
      if (!fill({incoming_, size}, now)) return false;
      if (!cipher_->open({header_, kHeaderSize}, {incoming_, size}, body.data)) {
        throw Break{Ending::kDamage, "a frame was damaged on its way"};
      }
      buffers_->give_back(incoming_);
    } else if (!fill(body, now)) {
      return false;
    }
    has_header_ = false;
    return true;
  }

  // Reads no further than `room`, since what follows the last frame belongs to the lane's next use.
  bool fill(Span<Byte> room, double now) {
    if (const int64_t early = std::min<int64_t>(ahead_.size(), room.size - filled_)) {
      std::memcpy(room.data + filled_, ahead_.data(), early);
      ahead_.erase(0, early);
      filled_ += early;
    }
    if (filled_ < room.size && !awaits_input) {
      if (const int64_t count = stream_->receive({room.data + filled_, room.size - filled_})) {
        filled_ += count;
        arrived += count;
        heard = now;
      }
      awaits_input = filled_ < room.size;
    }
    if (filled_ < room.size) return false;
    filled_ = 0;
    return true;
  }

  std::unique_ptr<ByteStream> stream_;
  std::string ahead_;
  std::unique_ptr<Cipher> cipher_;
  int peer_pid_;
  FrameBuffers* buffers_ = nullptr;
  const Loans* loans_ = nullptr;

  Byte header_out_[kHeaderSize], note_out_[kLoanSize];
  Byte* outgoing_ = nullptr;
  std::array<Bytes, 2> unsent_ = {};
  int64_t offered_ = 0;

  Byte header_[kHeaderSize], note_in_[kLoanSize];
  Byte* incoming_ = nullptr;
  bool has_header_ = false;
  int64_t filled_ = 0, coming_ = 0;
  std::optional<Loan> loan_;
};

}  // namespace p2pavg
