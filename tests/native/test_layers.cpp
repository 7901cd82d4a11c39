// A strided layer and its transpose, built from csrc alone on the default services.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "coords/layer.h"
#include "kernels/cpu/gemm.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using se::SiteRule;

template <class T>
se::Tensor view(T* data, se::Tensor::Shape shape) {
  se::Tensor tensor;
  tensor.present = true;
  tensor.pointer = data;
  tensor.dtype = se::dtype_of<T>();
  for (const int64_t extent : shape) tensor.shape[tensor.axes++] = extent;
  return tensor;
}

template <class T>
se::Tensor view(const se::Buffer<T>& buffer) {
  return buffer ? view(buffer.data, {buffer.size}) : se::Tensor{};
}

// One axis, and one batch item.
se::Key line(const Ints& positions, const std::optional<se::Bounds>& bounds = std::nullopt) {
  Ints rows;
  for (const int32_t position : positions) rows.insert(rows.end(), {0, position});
  const se::Tensor coordinates = view(rows.data(), {int64_t(positions.size()), 2});
  return std::get<0>(
      std::make_shared<se::Manager>()->insert(coordinates, {1}, bounds, false, std::nullopt));
}

Ints positions_of(const se::Key& key) {
  Ints positions;
  for (int64_t row = 0; row < key->sites.rows; ++row) {
    positions.push_back(key->sites.coordinates.data[2 * row + 1]);
  }
  return positions;
}

// One channel in and out.
Floats convolve(const se::Key& input, const se::Key& output, const se::Layer& layer,
                Floats features, Floats taps) {
  const auto map = layer.transposed ? se::layer_map(output, input, layer.offsets)
                                    : se::layer_map(input, output, layer.offsets);
  auto [inputs, outputs, starts] = map->pairs();
  if (layer.transposed) std::swap(inputs, outputs);
  const se::StridedTensor weight{view(taps.data(), {int64_t(taps.size()), 1, 1, 1}), {1, 1, 1, 1}};
  Floats out(output->sites.rows);
  se::Executor ex(se::kHost);
  se::gather_gemm(ex, view(features.data(), {input->sites.rows, 1}), weight, view(inputs),
                  view(outputs), view(starts), view(input->sites.order), view(output->sites.order),
                  {}, {}, 0, {}, std::nullopt, view(out.data(), {output->sites.rows, 1}));
  return out;
}

const se::Layer kDown{{0, 1}, {2}, {0}, SiteRule::kStrided, false};
const se::Layer kUp{{0, 1}, {2}, {0}, SiteRule::kParent, true};

void a_transposed_layer_returns_to_its_sites() {
  const se::Key fine = line({5, 0, -3, 1});
  const se::Key coarse = se::output_sites(fine, kDown);
  CHECK(positions_of(coarse) == (Ints{-4, 0, 4}) && coarse->stride == se::Stride{2});
  const Floats pooled = convolve(fine, coarse, kDown, {1, 2, 3, 4}, {1, 10});
  CHECK(pooled == (Floats{30, 42, 10}));

  const se::Key back = se::output_sites(coarse, kUp);
  CHECK(back.pointer() == fine.pointer());
  CHECK(convolve(coarse, back, kUp, pooled, {2, -1}) == (Floats{-10, 84, -30, -42}));
  CHECK(fine->manager->map_count() == 1);
}

void new_sites_stay_inside_the_bounds() {
  const se::Key sites = line({0, 6}, se::Bounds{{0}, {7}});
  // As a dense layer of size 3, stride 2 and padding 1.
  const se::Key window = se::output_sites(sites, {{-1, 0, 1}, {2}, {0}, SiteRule::kWindow, false});
  CHECK(positions_of(window) == (Ints{0, 6}) && window->bounds == (se::Bounds{{0}, {8}}));
  se::Layer grow{{-1, 0, 1}, {1}, {0}, SiteRule::kGenerative, false};
  CHECK(positions_of(se::output_sites(sites, grow)) == (Ints{0, 1, 5, 6}));
  grow.rule = SiteRule::kUnbounded;
  CHECK(positions_of(se::output_sites(sites, grow)) == (Ints{-1, 0, 1, 5, 6, 7}));
}

void a_layer_that_does_not_fit_is_refused() {
  try {
    se::output_sites(line({0}), kUp);
  } catch (const std::invalid_argument& error) {
    CHECK(std::string(error.what()).find("cannot refine") != std::string::npos);
    return;
  }
  CHECK(!"no exception");
}

void threads_share_one_manager() {
  const se::Key sites = line({9, 2, 3, 40});
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int64_t round = 0; round < 3000; ++round) {
        const se::Layer down{{0}, {2 + round % 50}, {0}, SiteRule::kStrided, false};
        const se::Layer grow{{0, 1 + round % 3}, {1}, {0}, SiteRule::kGenerative, false};
        se::layer_map(sites, se::output_sites(sites, down), down.offsets);
        se::layer_map(sites, se::output_sites(sites, grow), grow.offsets);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  // The coarser sets stay with the finer one; the grown ones went with their keys.
  CHECK(sites->manager->set_count() == 51 && sites->manager->map_count() == 50);
}

}  // namespace

int main() {
  a_transposed_layer_returns_to_its_sites();
  new_sites_stay_inside_the_bounds();
  a_layer_that_does_not_fit_is_refused();
  threads_share_one_manager();
}
