cmake_minimum_required(VERSION 3.18)
project(label_sweep LANGUAGES CXX)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(label_sweep label_sweep.cpp)
target_compile_features(label_sweep PRIVATE cxx_std_17)
target_include_directories(label_sweep SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(label_sweep PRIVATE "${ONNXRUNTIME_LIBRARY}")
# The runtime may come with a newer C++ library than the compiler's, and finds it when it loads.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(label_sweep PRIVATE "LINKER:--allow-shlib-undefined")
endif()
