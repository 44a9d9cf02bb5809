# Builds the library with cargo, and installs it with its header and the files that CMake and pkg-config look for.
cmake_minimum_required(VERSION 3.19)
file(STRINGS ../../Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(sparsevox VERSION ${version} LANGUAGES NONE)

set(SPARSEVOX_LIBRARY "" CACHE FILEPATH "A libsparsevox_c.so to install instead of building one")
if(NOT SPARSEVOX_LIBRARY)
  set(SPARSEVOX_LIBRARY ${PROJECT_BINARY_DIR}/release/libsparsevox_c.so)
  add_custom_target(library ALL USES_TERMINAL WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                    COMMAND cargo build --release --locked --target-dir ${PROJECT_BINARY_DIR})
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(sparsevox-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
configure_file(sparsevox.pc.in sparsevox.pc @ONLY)
install(PROGRAMS ${SPARSEVOX_LIBRARY} DESTINATION lib)
install(FILES include/sparsevox.h DESTINATION include)
install(FILES ${PROJECT_BINARY_DIR}/sparsevox.pc DESTINATION lib/pkgconfig)
install(FILES sparsevox-config.cmake ${PROJECT_BINARY_DIR}/sparsevox-config-version.cmake
        DESTINATION lib/cmake/sparsevox)
