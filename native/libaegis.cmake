# The target `aegis`: libaegis, from the sdist of pyaegis, in which its author publishes it.
#
# pyaegis can't be an ordinary dependency: it has no wheels for Linux, and once installed it has no headers and no
# public way to its C functions. So pip downloads the sdist, unless it is in the folder that P2PAVG_DOWNLOADS names.
set(pin_file "${CMAKE_CURRENT_LIST_DIR}/requirements.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pin_file}")
file(READ "${pin_file}" pin)
string(REGEX MATCH "pyaegis==([^ ]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
set(version "${CMAKE_MATCH_1}")
set(sha256 "${CMAKE_MATCH_2}")

set(downloads "$ENV{P2PAVG_DOWNLOADS}")
if(NOT downloads)
  set(downloads "${CMAKE_CURRENT_BINARY_DIR}")
elseif(NOT IS_ABSOLUTE "${downloads}")
  message(FATAL_ERROR "P2PAVG_DOWNLOADS must be an absolute path, not '${downloads}'")
endif()
set(sdist "${downloads}/pyaegis-${version}.tar.gz")

if(NOT EXISTS "${sdist}")
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --no-binary pyaegis
                          --requirement "${pin_file}" --dest "${downloads}")
endif()
if(NOT EXISTS "${sdist}")
  message(FATAL_ERROR
    "pip couldn't download the source of libaegis. Set PIP_INDEX_URL to an index that has pyaegis, or run\n"
    "  pip download --no-deps --no-binary pyaegis pyaegis==${version} --dest FOLDER\n"
    "elsewhere, and set P2PAVG_DOWNLOADS to a copy of that folder")
endif()

include(FetchContent)
FetchContent_Declare(pyaegis URL "${sdist}" URL_HASH "SHA256=${sha256}")
FetchContent_MakeAvailable(pyaegis)

set(root "${pyaegis_SOURCE_DIR}/c_src")
file(GLOB used "${root}/aegis128l/*.c" "${root}/common/*.c")
file(GLOB unused "${root}/aegis128x*/*.c" "${root}/aegis256*/*.c")
add_library(aegis STATIC ${used} ${unused})
target_include_directories(aegis SYSTEM PUBLIC "${root}/include")
set_target_properties(aegis PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
# aegis_init() needs the other variants to link, and they take six times as long to compile in full.
set_source_files_properties(${unused} PROPERTIES COMPILE_OPTIONS "-O0;-DDISABLE_AVX2")

install(FILES "${pyaegis_SOURCE_DIR}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/libaegis")
