// Runs a model from `frcnn export --standalone` with ONNX Runtime.
//
//   detect MODEL.onnx IMAGE...
//
// Prints a line for each detection, with tabs between: image, class, score, x1, y1, x2, y2.

#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <string>
#include <vector>

struct Detection {
  std::string name;
  float score;
  float x1, y1, x2, y2;  // In the picture's own pixels.
};

// Loading takes far longer than a run, so make one and keep it. Threads may share it.
class Detector {
 public:
  explicit Detector(const std::filesystem::path& model)
      : names_(read_lines(model.string() + ".names")),
        session_(environment(), model.c_str(), Ort::SessionOptions()) {}

  // Takes 8-bit BGR of any size, as OpenCV reads it. The best detection comes first.
  std::vector<Detection> detect(const cv::Mat& bgr) {
    cv::Mat rgb;  // Being new, it has no gaps between its rows.
    cv::cvtColor(bgr, rgb, cv::COLOR_BGR2RGB);
    const std::array<int64_t, 4> shape{1, rgb.rows, rgb.cols, 3};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto image = Ort::Value::CreateTensor<uint8_t>(memory, rgb.data, rgb.total() * 3,
                                                         shape.data(), shape.size());

    const char* input = "image";
    const std::array wanted{"boxes", "scores", "labels", "count", "status"};
    const auto outputs =
        session_.Run(Ort::RunOptions(), &input, &image, 1, wanted.data(), wanted.size());
    const auto* boxes = outputs[0].GetTensorData<float>();
    const auto* scores = outputs[1].GetTensorData<float>();
    const auto* labels = outputs[2].GetTensorData<int32_t>();
    const int32_t count = *outputs[3].GetTensorData<int32_t>();
    check(*outputs[4].GetTensorData<int32_t>());

    std::vector<Detection> found;
    for (int32_t i = 0; i < count; ++i) {
      const float* box = boxes + 4 * i;
      // Labels count from 1: 0 is the background, which has no name.
      found.push_back({names_.at(labels[i] - 1), scores[i], box[0], box[1], box[2], box[3]});
    }
    return found;
  }

 private:
  // A process has one, which must outlive every session.
  static Ort::Env& environment() {
    static Ort::Env shared(ORT_LOGGING_LEVEL_WARNING, "detect");
    shared.DisableTelemetryEvents();
    return shared;
  }

  static std::vector<std::string> read_lines(const std::string& path) {
    std::ifstream file(path);
    if (!file) throw std::runtime_error("Cannot read " + path + ": export with --standalone.");
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    return lines;
  }

  static void check(int32_t status) {
    constexpr int32_t kOverflow = 4;
    if (status & kOverflow) throw std::runtime_error("The network overflowed: export in fp32.");
    if (status != 0) std::cerr << "NMS hit a bound: export with a higher --nms-bounds.\n";
  }

  std::vector<std::string> names_;
  Ort::Session session_;
};

int main(int argc, char* argv[]) try {
  if (argc < 3) {
    std::cerr << "Usage: detect MODEL.onnx IMAGE...\n";
    return 2;
  }
  Detector detector(argv[1]);
  for (const auto& path : std::vector<std::string>(argv + 2, argv + argc)) {
    const cv::Mat picture = cv::imread(path);  // It turns a photo upright, as frcnn does.
    if (picture.empty()) throw std::runtime_error("Cannot read " + path + " as an image.");
    for (const auto& [name, score, x1, y1, x2, y2] : detector.detect(picture)) {
      std::cout << path << '\t' << name;
      for (float number : {score, x1, y1, x2, y2}) std::cout << '\t' << number;
      std::cout << '\n';
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
