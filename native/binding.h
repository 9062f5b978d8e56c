// A layout together with where its tensors lie at present. Immutable, so that any number of threads can use one.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "layout.h"

namespace p2pavg {

struct TensorError : std::invalid_argument {
  TensorError(int32_t tensor, const std::string& reason) : std::invalid_argument(reason), tensor(tensor) {}
  int32_t tensor;
};

struct Array {
  Byte* data;
  Format dtype;
  std::vector<Dim> dims;
};

class Binding {
 public:
  // Tensors with no array are left to another binding. Throws TensorError.
  Binding(std::shared_ptr<const Layout> layout, const std::vector<std::optional<Array>>& arrays);

  const Layout& layout() const { return *layout_; }
  uint64_t id() const { return id_; }
  const std::vector<View>& tensors() const { return tensors_; }
  const std::vector<Dim>& dims() const { return dims_; }
  const std::vector<int32_t>& shadows() const { return shadows_; }
  Views views() const { return {tensors_.data(), dims_.data(), shadows_.data()}; }

  bool has(int32_t tensor) const { return tensors_[tensor].data != nullptr; }
  bool has_all(Range range) const;
  // Whether other tensors write all of this one's memory.
  bool is_hidden(int32_t tensor) const { return hidden_[tensor]; }
  // Where a piece of a tensor lies if its memory already is its wire form, or else null.
  Byte* verbatim(int32_t tensor, Range piece) const;

 private:
  View describe(int32_t tensor, const Array& array);
  void resolve_sharing();
  bool are_interleaved(const View& a, const View& b) const;
  bool covers(int32_t outer, int32_t inner) const;

  std::shared_ptr<const Layout> layout_;
  uint64_t id_;
  std::vector<View> tensors_;
  std::vector<Dim> dims_;
  std::vector<int32_t> shadows_;
  std::vector<bool> hidden_;
};

}  // namespace p2pavg
