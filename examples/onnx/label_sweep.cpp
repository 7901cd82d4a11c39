// Labels a KITTI sweep with a file from `sparseengine export`, without Python.
//
// The sweep is rows of four float32: x, y, z and intensity. The labels are one int32 class code for
// each point, as in SemanticKITTI's .label files.
#include <onnxruntime_cxx_api.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace fs = std::filesystem;

namespace {

using Point = std::array<float, 4>;

std::vector<Point> read_sweep(const fs::path& path) {
  const std::runtime_error not_a_sweep(path.string() + " does not hold rows of four float32");
  const std::uintmax_t bytes = fs::file_size(path);
  if (bytes % sizeof(Point)) throw not_a_sweep;
  std::vector<Point> sweep(bytes / sizeof(Point));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(sweep.data()), bytes)) {
    throw std::runtime_error("cannot read " + path.string());
  }
  return sweep;
}

// Sensors mark a ray that met nothing with NaN. Such a point gets the code 0.
bool is_located(const Point& point) { return std::isfinite(point[0] + point[1] + point[2]); }

std::vector<int32_t> label(Ort::Session& session, const std::vector<Point>& sweep) {
  std::vector<double> points;
  std::vector<float> intensity;
  for (const Point& point : sweep) {
    if (!is_located(point)) continue;
    points.insert(points.end(), point.begin(), point.begin() + 3);
    intensity.push_back(point[3]);
  }

  // Each input but the points is an attribute. One that the sweep lacks gets no values.
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  Ort::IoBinding binding(session);
  for (const std::string& name : session.GetInputNames()) {
    const int64_t rows = name == "points" || name == "intensity" ? intensity.size() : 0;
    const int64_t shape[] = {rows, 3};
    binding.BindInput(name.c_str(),
                      name == "points"
                          ? Ort::Value::CreateTensor(memory, points.data(), 3 * rows, shape, 2)
                          : Ort::Value::CreateTensor(memory, intensity.data(), rows, shape, 1));
  }
  binding.BindOutput("labels", memory);
  session.Run(Ort::RunOptions(), binding);

  const std::vector<Ort::Value> outputs = binding.GetOutputValues();
  const int32_t* found = outputs[0].GetTensorData<int32_t>();
  std::vector<int32_t> labels;
  for (const Point& point : sweep) labels.push_back(is_located(point) ? *found++ : 0);
  return labels;
}

void write_labels(const fs::path& path, const std::vector<int32_t>& labels) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(labels.data()), labels.size() * sizeof(int32_t));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4 && count != 5) {
    std::fputs("usage: label_sweep MODEL.onnx SWEEP.bin OUT.label [OPERATOR_LIBRARY]\n", stderr);
    return 2;
  }
  const fs::path model = arguments[1], sweep = arguments[2], out = arguments[3];
  if (fs::exists(out)) throw std::runtime_error(out.string() + " exists; pick another name");

  Ort::Env environment(ORT_LOGGING_LEVEL_FATAL);  // Errors arrive as exceptions.
  Ort::SessionOptions options;
  options.DisableMemPattern();  // It suits only inputs whose shapes decide all other shapes.
  if (count == 5) options.RegisterCustomOpsLibrary(fs::absolute(arguments[4]).c_str());
  Ort::Session session(environment, model.c_str(), options);

  const std::vector<int32_t> labels = label(session, read_sweep(sweep));
  write_labels(out, labels);
  std::map<int32_t, size_t> counts;
  for (const int32_t code : labels) ++counts[code];
  for (const auto& [code, points] : counts) std::printf("code %d: %zu points\n", code, points);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
