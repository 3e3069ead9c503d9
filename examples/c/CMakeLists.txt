cmake_minimum_required(VERSION 3.13)
project(mask C)

find_package(npuseal_erf_mask REQUIRED)
add_executable(mask mask.c)
set_target_properties(mask PROPERTIES C_STANDARD 99)
target_link_libraries(mask PRIVATE npuseal::erf_mask)
