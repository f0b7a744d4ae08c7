// Dense row-major arrays: View for inputs, Array for results.
#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "tokenferry/device.hpp"
#include "tokenferry/kernel/detail/numbers.hpp"

namespace tokenferry {

std::string_view name(DType dtype);

template <class T>
consteval DType dtype_of() {
  if constexpr (std::is_same_v<T, BFloat16>)
    return DType::bfloat16;
  else if constexpr (std::is_same_v<T, Float16>)
    return DType::float16;
  else if constexpr (std::is_same_v<T, float>)
    return DType::float32;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::int32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::int64;
  else if constexpr (std::is_same_v<T, int8_t>)
    return DType::int8;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::uint8;
  else if constexpr (std::is_same_v<T, Float8>)
    return DType::float8_e4m3fn;
  else {
    static_assert(std::is_same_v<T, bool>, "tokenferry has no DType for this element type");
    return DType::boolean;
  }
}

// A non-owning [rows, columns] matrix.
struct View {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t rows = 0;
  int64_t columns = 0;
};

namespace detail {
int64_t count_rows(int64_t elements, int64_t columns);
void check_dtype(DType actual, DType requested);
}  // namespace detail

// Views a vector, span or array as rows of `columns` elements.
template <std::ranges::contiguous_range Values>
View view(const Values& values, int64_t columns) {
  return {std::ranges::data(values), dtype_of<std::ranges::range_value_t<Values>>(),
          detail::count_rows(std::ranges::ssize(values), columns), columns};
}

// A 1-D or 2-D result. Copies share the memory, which the library neither frees nor reuses while a copy
// exists.
class Array {
 public:
  Array() = default;
  Array(std::shared_ptr<void> memory, Device device, DType dtype, int64_t length)
      : memory_(std::move(memory)), device_(device), dtype_(dtype), rows_(length) {}
  Array(std::shared_ptr<void> memory, Device device, DType dtype, int64_t rows, int64_t columns)
      : memory_(std::move(memory)),
        device_(device),
        dtype_(dtype),
        dimensions_(2),
        rows_(rows),
        columns_(columns) {}

  void* data() const { return memory_.get(); }
  const std::shared_ptr<void>& memory() const { return memory_; }
  Device device() const { return device_; }
  DType dtype() const { return dtype_; }
  int dimensions() const { return dimensions_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }  // 1 for a 1-D array
  int64_t bytes() const { return rows_ * columns_ * element_bytes(dtype_); }

  // Returns an array of `rows` rows in `memory`, with the same device, dtype and columns.
  Array with_memory(std::shared_ptr<void> memory, int64_t rows) const {
    return dimensions_ == 1 ? Array(std::move(memory), device_, dtype_, rows)
                            : Array(std::move(memory), device_, dtype_, rows, columns_);
  }

  // Returns all elements, in the memory of device(). Throws TypeError unless T is the element type.
  template <class T>
  std::span<T> values() const {
    detail::check_dtype(dtype_, dtype_of<T>());
    return {static_cast<T*>(data()), static_cast<size_t>(rows_ * columns_)};
  }

  operator View() const { return {data(), dtype_, rows_, columns_}; }

 private:
  std::shared_ptr<void> memory_;
  Device device_;
  DType dtype_ = DType::float32;
  int dimensions_ = 1;
  int64_t rows_ = 0;
  int64_t columns_ = 1;
};

}  // namespace tokenferry
