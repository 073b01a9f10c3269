# Written by acc's export, for gcc or clang.
#
# Build it by itself, or use add_subdirectory and link with `@name`. The library is static unless
# BUILD_SHARED_LIBS is on.
cmake_minimum_required(VERSION 3.13)
project(@name C)
find_package(Threads REQUIRED)

# The runtime asks whether the processor has the target's instructions, so it uses none of them.
file(GLOB runtime src/runtime/*.c)
set(kernels@kernels)
add_library(@name ${runtime} ${kernels} src/interface.c src/loops.c src/steps.c)
target_compile_options(@name PRIVATE @flags
  "-include${CMAKE_CURRENT_SOURCE_DIR}/src/prefixes.h")
set_property(SOURCE ${kernels} src/loops.c src/steps.c APPEND PROPERTY COMPILE_OPTIONS @target_flags)
set_property(SOURCE src/interface.c src/loops.c APPEND PROPERTY COMPILE_OPTIONS @loop_flags)
set_property(SOURCE src/steps.c APPEND PROPERTY COMPILE_OPTIONS @step_flags)
target_include_directories(@name PRIVATE src/kernels INTERFACE .)
target_link_libraries(@name PRIVATE m Threads::Threads)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example example.c)
  target_link_libraries(example PRIVATE @name)
endif()
