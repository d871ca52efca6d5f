add_executable(train_digits
  digits/data.c digits/network.c digits/options.c digits/profiling.c digits/train.c)
target_compile_definitions(train_digits PRIVATE "DIGITS_CSV=\"${CMAKE_CURRENT_SOURCE_DIR}/digits/digits.csv\"")

add_executable(train_ratings ratings/train.c)

add_executable(average_server custom_server/server.c)
add_executable(average_worker custom_server/worker.c)

foreach(example train_digits train_ratings average_server average_worker)
  target_link_libraries(${example} PRIVATE kvscope::shared m)
endforeach()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_executable(fit_line cpp/fit_line.cpp)
  target_compile_features(fit_line PRIVATE cxx_std_17)
  target_link_libraries(fit_line PRIVATE kvscope::shared)
endif()
