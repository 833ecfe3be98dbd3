# One library for each instruction set, all from the same source. funnet/ops/native.py loads the best.
cmake_minimum_required(VERSION 3.18)
project(funnet LANGUAGES CXX)

option(FUNNET_STRICT "Treat warnings as errors" OFF)
option(FUNNET_SANITIZE "Build with the address and undefined-behaviour sanitisers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(FUNNET_STRICT)
  add_compile_options(-Werror)
endif()
if(FUNNET_SANITIZE)
  add_compile_definitions(FUNNET_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib)

add_library(handler OBJECT call.cc xla.cc)
target_include_directories(handler SYSTEM PRIVATE "${jaxlib}/include")

function(add_kernels name)
  add_library(${name} MODULE $<TARGET_OBJECTS:handler> activations.cc attention.cc attention_step.cc
              channel_norm.cc convolution.cc convolution_gradients.cc copies.cc dense.cc depthwise.cc formula.cc
              layer_norm.cc multiply.cc pooling.cc quantize.cc recurrent.cc winners.cc winograd.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "kernels_" SUFFIX ".so" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS ${name} DESTINATION funnet/ops)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mfma)
endif()
