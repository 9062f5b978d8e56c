// What a flow needs of a lane: bytes that move without blocking, and a cipher.
#pragma once

#include <sys/socket.h>
#include <sys/uio.h>
#ifdef __linux__
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#endif

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "engine.h"

namespace p2pavg {

using Bytes = Span<const Byte>;

enum class Ending {
  kNone,
  kDone,
  kLost,    // the connection broke
  kDamage,  // the other end, or something on the way, sent a frame that is spoiled or out of place
};

// Thrown to end one lane. The others go on.
struct Break {
  Ending ending;
  std::string what;
};

inline std::string describe_errno() {
  std::string text = std::generic_category().message(errno);
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

// What a stream has taken and not yet delivered. All is 0 where the system can't tell.
struct Backlog {
  int64_t unsent = 0, flying = 0;
  double round_trip = 0;  // the least that it has seen
};

// `send` and `receive` return how many bytes moved, where 0 means to wait, and throw Break.
class ByteStream {
 public:
  virtual ~ByteStream() = default;
  virtual int descriptor() const { return -1; }
  virtual Backlog backlog() const { return {}; }
  virtual int64_t send(Bytes first, Bytes second) = 0;
  virtual int64_t receive(Span<Byte> room) = 0;
};

class Socket final : public ByteStream {
 public:
  // The descriptor stays its owner's, and must not block.
  explicit Socket(int descriptor) : descriptor_(descriptor) {}

  int descriptor() const override { return descriptor_; }

#ifdef __linux__
  Backlog backlog() const override {
    tcp_info info = {};
    socklen_t size = sizeof info;
    int queued = 0;
    if (getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &size) || ioctl(descriptor_, SIOCOUTQ, &queued))
      return {};
    const int64_t unsent = info.tcpi_notsent_bytes, behind_a_loss = int64_t{info.tcpi_sacked} * info.tcpi_snd_mss;
    return {unsent, std::max<int64_t>(queued - unsent - behind_a_loss, 0),
            std::min(info.tcpi_min_rtt, info.tcpi_rtt) / 1e6};
  }
#endif

  int64_t send(Bytes first, Bytes second) override {
    iovec pieces[] = {{const_cast<Byte*>(first.data), static_cast<size_t>(first.size)},
                      {const_cast<Byte*>(second.data), static_cast<size_t>(second.size)}};
    msghdr message = {};
    message.msg_iov = pieces;
    message.msg_iovlen = 2;
    return checked(sendmsg(descriptor_, &message, MSG_NOSIGNAL));
  }

  int64_t receive(Span<Byte> room) override {
    const ssize_t count = recv(descriptor_, room.data, room.size, 0);
    if (count == 0) throw Break{Ending::kLost, "closed by the other end"};
    return checked(count);
  }

 private:
  static int64_t checked(ssize_t count) {
    if (count >= 0) return count;
    if (errno == EAGAIN || errno == EINTR) return 0;
    throw Break{Ending::kLost, describe_errno()};
  }

  int descriptor_;
};

// Both directions of a lane. A sealed body is the ciphertext and then a tag, which also covers the frame's header.
class Cipher {
 public:
  static constexpr int64_t kTagSize = 32;

  virtual ~Cipher() = default;
  virtual void seal(Bytes header, Bytes body, Byte* sealed) = 0;
  virtual bool open(Bytes header, Bytes sealed, Byte* body) = 0;
};

}  // namespace p2pavg
