// AEGIS-128L with tags of 256 bits. libaegis picks the processor's AES instructions, or does without, in `aegis_init`.
#pragma once

#include <aegis.h>

#include "flow/stream.h"

namespace p2pavg {

// Each key serves one direction of one use of a lane, so a counter is a safe nonce.
class Aegis final : public Cipher {
 public:
  using Block = std::array<Byte, 16>;  // a key or a nonce

  // `sealed` frames have left under the key `sending` already.
  Aegis(Block sending, Block receiving, uint64_t sealed) : sending_(sending), receiving_(receiving), sealed_(sealed) {}

  static void encrypt(const Block& key, const Block& nonce, Bytes header, Bytes body, Byte* sealed) {
    aegis128l_encrypt(sealed, kTagSize, body.data, body.size, header.data, header.size, nonce.data(), key.data());
  }

  void seal(Bytes header, Bytes body, Byte* sealed) override {
    encrypt(sending_, nonce(++sealed_), header, body, sealed);
  }

  bool open(Bytes header, Bytes sealed, Byte* body) override {
    return aegis128l_decrypt(body, sealed.data, sealed.size, kTagSize, header.data, header.size,
                             nonce(++opened_).data(), receiving_.data()) == 0;
  }

 private:
  static Block nonce(uint64_t count) {
    Block bytes = {};
    for (int at = 15; count; count >>= 8) bytes[at--] = static_cast<Byte>(count);
    return bytes;
  }

  Block sending_, receiving_;
  uint64_t sealed_, opened_ = 0;
};

}  // namespace p2pavg
