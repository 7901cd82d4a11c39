// The steps of a detector that standard operators cannot express.
#include "detection/kernels.h"
#include "onnx/operator.h"

namespace se::onnx {
namespace {

int64_t limit(const Attributes& attributes, const char* name) {
  const int64_t value = attributes.integer(name);
  require(value >= 0 && value <= kMaxRows, name, " must be from 0 to ", kMaxRows);
  return value;
}

// Real settings are inputs, because an attribute would round them to float32.
template <size_t kCount>
std::array<double, kCount> settings(const Call& call, size_t index, const char* name) {
  std::array<double, kCount> values;
  std::copy_n(call.input(index).data<double>(name, {int64_t{kCount}}), kCount, values.begin());
  return values;
}

Kernel voxelize(const Attributes& attributes) {
  const int64_t slots = limit(attributes, "max_points"), most = limit(attributes, "max_voxels");
  return [=](Call& call) {
    const Tensor points = call.input(0);
    const auto size = settings<3>(call, 1, "voxel_size");
    const auto range = settings<6>(call, 2, "range");
    const auto cells = call.ex.scratch<int64_t>(points.size(0));
    const auto rows = call.ex.scratch<int32_t>(points.size(0)),
               starts = call.ex.scratch<int32_t>(points.size(0));
    const int64_t count =
        lesser(most, detection::find_voxels(call.ex, points, size, range, view(cells), view(rows),
                                            view(starts)));
    detection::fill_voxels(call.ex, points, size, range, view(cells), view(rows), view(starts),
                           call.output<float>(0, {count, slots, points.size(1)}),
                           call.output<int32_t>(1, {count, 3}), call.output<int32_t>(2, {count}));
  };
}

Kernel suppress(const Attributes& attributes) {
  const int64_t most = limit(attributes, "max_count"), offset = limit(attributes, "offset");
  return [=](Call& call) {
    const Tensor boxes = call.input(0);
    const auto [overlap, score] = settings<2>(call, 2, "thresholds");
    const auto keep = call.ex.scratch<int64_t>(boxes.size(0));
    const int64_t count = detection::nms(call.ex, boxes, call.input(1), call.input(3), overlap,
                                         offset, score, most, view(keep));
    call.copy_out(0, keep.data, {count});
  };
}

}  // namespace

std::vector<Definition> detection_operators() {
  return {{"Voxelize", {kFloats, kDoubles, kDoubles}, {kFloats, kInts, kInts}, voxelize},
          {"Nms", {kFloats, kFloats, kDoubles, optional(kLongs)}, {kLongs}, suppress}};
}

}  // namespace se::onnx
