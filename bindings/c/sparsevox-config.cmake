# Defines the target sparsevox::sparsevox.
if(NOT TARGET sparsevox::sparsevox)
  get_filename_component(_sparsevox_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(sparsevox::sparsevox SHARED IMPORTED)
  set_target_properties(sparsevox::sparsevox PROPERTIES
                        IMPORTED_LOCATION "${_sparsevox_prefix}/lib/libsparsevox_c.so"
                        INTERFACE_INCLUDE_DIRECTORIES "${_sparsevox_prefix}/include")
  unset(_sparsevox_prefix)
endif()
