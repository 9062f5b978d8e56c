cmake_minimum_required(VERSION 3.24)
project(p2pavg LANGUAGES CXX)
