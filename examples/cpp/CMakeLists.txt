cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

find_package(OpenCV REQUIRED COMPONENTS core imgcodecs imgproc)
# Not every build of ONNX Runtime has a CMake package, so look for its files.
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(detect PRIVATE ${ONNXRUNTIME_LIBRARY} ${OpenCV_LIBS})
