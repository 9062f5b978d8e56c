#include "binding.h"

#include <atomic>

namespace p2pavg {
namespace {

std::atomic<uint64_t> last_id{0};

int64_t address(const View& view) { return reinterpret_cast<intptr_t>(view.data); }

// The same traversal in the fewest dims.
std::vector<Dim> collapse(const std::vector<Dim>& dims) {
  std::vector<Dim> result;
  for (const Dim& dim : dims) {
    if (dim.size == 1) continue;
    if (!result.empty() && result.back().stride == dim.size * dim.stride) {
      result.back() = {result.back().size * dim.size, dim.stride};
    } else {
      result.push_back(dim);
    }
  }
  return result;
}

}  // namespace

Binding::Binding(std::shared_ptr<const Layout> layout, const std::vector<std::optional<Array>>& arrays)
    : layout_(std::move(layout)), id_(++last_id), hidden_(arrays.size()) {
  if (arrays.size() != layout_->segments().size()) throw std::invalid_argument("the layout has more or fewer tensors");
  tensors_.reserve(arrays.size());
  for (const auto& array : arrays) {
    tensors_.push_back(array ? describe(static_cast<int32_t>(tensors_.size()), *array) : View{});
  }
  resolve_sharing();
}

View Binding::describe(int32_t tensor, const Array& array) {
  const Segment& segment = layout_->segments()[tensor];
  int64_t values = 1;
  for (const Dim& dim : array.dims) values *= dim.size;
  if (values != segment.values || array.dtype != segment.dtype) throw TensorError(tensor, "has another size or dtype");
  if (values == 0) return {};
  if (!array.data) throw TensorError(tensor, "has no storage");

  const int64_t width = value_bytes(array.dtype);
  std::vector<Dim> dims = collapse(array.dims);
  if (dims.empty() || (dims.size() == 1 && dims[0].stride == width)) return {array.data, values * width, 0, 0, 0, 0};

  View view = {array.data, width, static_cast<int32_t>(dims_.size()), static_cast<int32_t>(dims.size()), 0, 0};
  dims_.insert(dims_.end(), dims.begin(), dims.end());
  std::sort(dims.begin(), dims.end(), [](const Dim& a, const Dim& b) { return a.stride < b.stride; });
  for (const Dim& dim : dims) {
    if (dim.stride < view.span) {
      throw TensorError(tensor, "is expanded or overlaps itself, so it can't be updated in place: pass a clone()");
    }
    view.span += (dim.size - 1) * dim.stride;
  }
  dims_.insert(dims_.end(), dims.rbegin(), dims.rend());
  return view;
}

// Memory that several tensors share is written once: by the largest of them, and among equals by the first.
void Binding::resolve_sharing() {
  const std::vector<Segment>& segments = layout_->segments();
  std::vector<int32_t> order;
  for (int32_t tensor = 0; tensor < static_cast<int32_t>(tensors_.size()); ++tensor) {
    if (has(tensor)) order.push_back(tensor);
  }
  std::sort(order.begin(), order.end(),
            [&](int32_t a, int32_t b) { return address(tensors_[a]) < address(tensors_[b]); });

  std::vector<std::pair<int32_t, int32_t>> yields;  // (a tensor, one that takes precedence)
  for (auto a = order.begin(); a != order.end(); ++a) {
    const int64_t end = address(tensors_[*a]) + tensors_[*a].span;
    for (auto b = a + 1; b != order.end() && address(tensors_[*b]) < end; ++b) {
      if (are_interleaved(tensors_[*a], tensors_[*b])) continue;
      const bool a_wins = std::pair(segments[*a].values, -*a) > std::pair(segments[*b].values, -*b);
      const int32_t winner = a_wins ? *a : *b, loser = a_wins ? *b : *a;
      if (segments[winner].dtype != segments[loser].dtype) {
        throw TensorError(loser, "shares memory with tensor " + std::to_string(winner) + ", which has another dtype");
      }
      if (covers(winner, loser)) hidden_[loser] = true;
      if (!hidden_[loser]) yields.emplace_back(loser, winner);
    }
  }
  std::sort(yields.begin(), yields.end());
  for (const auto& [loser, winner] : yields) {
    if (tensors_[loser].shadow_count++ == 0) tensors_[loser].shadow = static_cast<int32_t>(shadows_.size());
    shadows_.push_back(winner);
  }
}

// Recognises separate columns of one matrix, which share no value and so need no check for each. `a` starts first.
bool Binding::are_interleaved(const View& a, const View& b) const {
  if (a.rank == 0 || b.rank == 0) return false;
  const Dim rows_a = dims_[a.dim + a.rank], rows_b = dims_[b.dim + b.rank];
  if (rows_a.stride != rows_b.stride) return false;
  const int64_t pitch = rows_a.stride, shift = (address(b) - address(a)) % pitch;
  return a.span - (rows_a.size - 1) * pitch <= shift && shift + b.span - (rows_b.size - 1) * pitch <= pitch;
}

bool Binding::covers(int32_t outer, int32_t inner) const {
  const Segment& segment = layout_->segments()[outer];
  const View &a = tensors_[outer], &b = tensors_[inner];
  const bool has_no_gaps = a.span == segment.values * value_bytes(segment.dtype);
  return has_no_gaps && address(a) <= address(b) && address(b) + b.span <= address(a) + a.span;
}

bool Binding::has_all(Range range) const {
  bool all = true;
  layout_->each_piece(range, [&](int32_t tensor, Range) { all = all && has(tensor); });
  return all;
}

Byte* Binding::verbatim(int32_t tensor, Range piece) const {
  const Segment& segment = layout_->segments()[tensor];
  const View& view = tensors_[tensor];
  if (!view.data || view.rank != 0 || segment.format != segment.dtype) return nullptr;
  return view.data + (piece.begin - segment.wire.begin);
}

}  // namespace p2pavg
