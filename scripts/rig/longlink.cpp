// Long, fast links between network namespaces, on kernels without netem. `long_links` in netns.py builds and runs it.
//
//   longlink ROUND_TRIP_MS QUEUE_MS LOSS (NAMESPACE DOWN_MBIT UP_MBIT)...
//
// The k-th namespace gets an interface `eth0`, which is to have the address 10.77.0.k. Each host receives and sends at
// its rates, and drops what would queue for more than QUEUE_MS. Packets stay whole (64 KiB, by segmentation offload),
// so a fraction of a core carries several Gbit/s. But rates and losses are those of the Ethernet frames that they stand
// for. It prints "ready", and runs until its standard input closes.
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

using Bytes = std::vector<char>;

// The kernel's virtio_net_hdr, which precedes each packet. Its own header file isn't valid C++.
struct Offload {
  uint8_t flags, segmentation;
  uint16_t header_bytes, segment_bytes, checksum_start, checksum_offset;
};

constexpr size_t kIp = sizeof(Offload), kEthernetHeader = 14;
constexpr double kShortestSleep = 250e-6;
constexpr int kReadsInATurn = 256;  // so that a flood can't hold up deliveries

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void check(bool ok, const char* what) {
  if (!ok) perror(what), exit(1);
}

template <class T>
T get(const Bytes& bytes, size_t at) {
  T value;
  memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

template <class T>
void put(Bytes& bytes, size_t at, T value) {
  memcpy(bytes.data() + at, &value, sizeof value);
}

// A packet as the frames that a real link would carry.
class Frames {
 public:
  explicit Frames(const Bytes& packet) : packet_(packet), offload_(get<Offload>(packet, 0)) {
    if (!offload_.segmentation) return;
    tcp_ = kIp + 4 * get<iphdr>(packet, kIp).ihl;
    data_ = tcp_ + 4 * get<tcphdr>(packet, tcp_).doff;
    count_ = (packet.size() - data_ + offload_.segment_bytes - 1) / offload_.segment_bytes;
  }

  size_t count() const { return count_; }
  size_t wire_bytes() const { return packet_.size() - kIp + (count_ - 1) * (data_ - kIp) + count_ * kEthernetHeader; }

  // Some frames of several as one packet. The receiver checks no TCP checksum that was left to the offload.
  Bytes cut(size_t first, size_t end) const {
    const size_t skipped = first * offload_.segment_bytes;
    const size_t stop = std::min(data_ + end * offload_.segment_bytes, packet_.size());
    Bytes piece(packet_.begin(), packet_.begin() + data_);
    piece.insert(piece.end(), packet_.begin() + data_ + skipped, packet_.begin() + stop);
    if (end - first == 1) put<uint8_t>(piece, offsetof(Offload, segmentation), 0);

    auto tcp = get<tcphdr>(piece, tcp_);
    tcp.seq = htonl(ntohl(tcp.seq) + skipped);
    if (end < count_) tcp.fin = tcp.psh = 0;
    put(piece, tcp_, tcp);

    put<uint16_t>(piece, kIp + offsetof(iphdr, tot_len), htons(piece.size() - kIp));
    put<uint16_t>(piece, kIp + offsetof(iphdr, check), 0);
    uint32_t sum = 0;
    for (size_t at = kIp; at < tcp_; at += 2) sum += get<uint16_t>(piece, at);
    put<uint16_t>(piece, kIp + offsetof(iphdr, check), ~((sum - 1) % 0xffff + 1));
    return piece;
  }

 private:
  const Bytes& packet_;
  const Offload offload_;
  size_t tcp_ = 0, data_ = kIp, count_ = 1;
};

struct Queue {
  double rate;       // bytes a second
  double empty = 0;  // when it next is
};

struct Host {
  int fd;
  Queue down, up;
};

class Links {
 public:
  Links(std::vector<Host> hosts, double round_trip, double longest_queue, double loss)
      : hosts_(std::move(hosts)), round_trip_(round_trip), longest_queue_(longest_queue), lose_(loss) {}

  void take_from(size_t from) {
    static char buffer[1 << 17];
    for (int turn = 0; turn < kReadsInATurn; ++turn) {
      const ssize_t size = read(hosts_[from].fd, buffer, sizeof buffer);
      if (size < static_cast<ssize_t>(kIp + sizeof(iphdr))) return;
      Bytes packet(buffer, buffer + size);
      const auto ip = get<iphdr>(packet, kIp);
      const size_t to = (ntohl(ip.daddr) & 0xff) - size_t{1};
      if (ip.version == 4 && to < hosts_.size()) send_survivors(from, to, std::move(packet));
    }
  }

  // Returns the seconds until more is due, or a negative number if nothing travels.
  double deliver() {
    while (!travelling_.empty()) {
      if (const double wait = travelling_.begin()->first - now(); wait > 0) return std::max(wait, kShortestSleep);
      auto due = travelling_.extract(travelling_.begin());
      Packet& packet = due.mapped();
      if (packet.received) {
        check(write(hosts_[packet.to].fd, packet.bytes.data(), packet.bytes.size()) > 0, "write");
      } else {
        enqueue(hosts_[packet.to].down, due.key(), 0, {packet.to, true, std::move(packet.bytes)});
      }
    }
    return -1;
  }

 private:
  struct Packet {
    size_t to;
    bool received;  // it has passed the receiver's queue too
    Bytes bytes;
  };

  void send_survivors(size_t from, size_t to, Bytes packet) {
    Queue& up = hosts_[from].up;
    const auto send = [&](Bytes bytes) { enqueue(up, now(), round_trip_ / 2, {to, false, std::move(bytes)}); };
    const Frames frames(packet);
    size_t first = 0;
    for (size_t frame = 0; lose_.p() > 0 && frame < frames.count(); ++frame) {
      if (!lose_(random_)) continue;
      if (first < frame) send(frames.cut(first, frame));
      first = frame + 1;
    }
    if (first < frames.count()) send(first ? frames.cut(first, frames.count()) : std::move(packet));
  }

  void enqueue(Queue& queue, double time, double delay, Packet packet) {
    if (queue.empty - time > longest_queue_) return;
    queue.empty = std::max(queue.empty, time) + Frames(packet.bytes).wire_bytes() / queue.rate;
    travelling_.emplace(queue.empty + delay, std::move(packet));
  }

  std::vector<Host> hosts_;
  const double round_trip_, longest_queue_;
  std::bernoulli_distribution lose_;
  std::mt19937_64 random_;
  std::multimap<double, Packet> travelling_;
};

int open_interface(const std::string& space) {
  check(!setns(open(("/run/netns/" + space).c_str(), O_RDONLY), CLONE_NEWNET), "setns");
  const int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  ifreq request{};
  snprintf(request.ifr_name, IFNAMSIZ, "eth0");
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  check(fd >= 0 && !ioctl(fd, TUNSETIFF, &request) && !ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4), "tun");
  return fd;
}

}  // namespace

int main(int count, char** words) {
  if (count < 7 || count % 3 != 1) {
    return fputs("usage: longlink ROUND_TRIP_MS QUEUE_MS LOSS (NAMESPACE DOWN_MBIT UP_MBIT)...\n", stderr), 2;
  }
  std::vector<Host> hosts;
  std::vector<pollfd> fds;
  for (int k = 4; k < count; k += 3) {
    hosts.push_back({open_interface(words[k]), {atof(words[k + 1]) * 1e6 / 8}, {atof(words[k + 2]) * 1e6 / 8}});
    fds.push_back({hosts.back().fd, POLLIN, 0});
  }
  fds.push_back({STDIN_FILENO, POLLIN, 0});
  Links links(hosts, atof(words[1]) / 1e3, atof(words[2]) / 1e3, atof(words[3]));
  puts("ready"), fflush(stdout);

  while (!fds.back().revents) {
    const double wait = links.deliver();
    const timespec timeout = {0, static_cast<long>(std::min(wait, 0.5) * 1e9)};
    check(ppoll(fds.data(), fds.size(), wait < 0 ? nullptr : &timeout, nullptr) >= 0, "poll");
    for (size_t from = 0; from < hosts.size(); ++from) {
      if (fds[from].revents) links.take_from(from);
    }
  }
}
