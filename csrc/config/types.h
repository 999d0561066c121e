#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "config/config.h"
#include "config/value.h"

// The types of keys. Each says in words what it `takes`, can `read` a value into a member, and can
// `write` the member as a value that reads back the same.
namespace sennit::config {

/// The key being read, and where its problems go.
struct Site {
  std::string name;
  std::string takes;
  Problems& problems;

  /// Says that `value` is not what the key takes.
  void reject(const ConfigValue& value, std::string_view hint = {}) const;
};

struct Integer {
  std::int64_t min = 1, max = std::numeric_limits<int>::max();

  std::string takes() const;
  void read(const ConfigValue& value, std::int64_t& member, const Site& site) const;
  void read(const ConfigValue& value, int& member, const Site& site) const;
  static ConfigValue write(std::int64_t member);
};

struct Number {
  enum class Range : std::uint8_t { positive, non_negative, below_one, up_to_one };
  Range range;

  std::string takes() const;
  void read(const ConfigValue& value, double& member, const Site& site) const;
  static ConfigValue write(double member);
};

struct Boolean {
  static std::string takes() { return "true or false"; }
  static void read(const ConfigValue& value, bool& member, const Site& site);
  static ConfigValue write(bool member);
};

struct Pattern {
  static std::string takes() { return "a name pattern"; }
  static void read(const ConfigValue& value, std::string& member, const Site& site);
  static ConfigValue write(const std::string& member);
};

/// Any text but an empty one, as it is.
struct Text {
  std::string meaning = "a text";

  std::string takes() const { return meaning; }
  static void read(const ConfigValue& value, std::string& member, const Site& site);
  static ConfigValue write(const std::string& member) { return Pattern::write(member); }
};

/// Text in which ${VARIABLES} are expanded.
struct Path {
  std::string meaning = "a path";

  std::string takes() const { return meaning; }
  static void read(const ConfigValue& value, std::string& member, const Site& site);
  static ConfigValue write(const std::string& member);
};

/// A path, or the text of a Jinja template itself.
struct PathOrTemplate {
  static std::string takes() { return "a Jinja template or its file, or a tokenizer that has one"; }
  static void read(const ConfigValue& value, std::string& member, const Site& site);
  static ConfigValue write(const std::string& member);
};

struct Size {
  static std::string takes() { return "a size such as 512MB or 4GiB"; }
  static void read(const ConfigValue& value, std::int64_t& member, const Site& site);
  static ConfigValue write(std::int64_t member) { return Integer::write(member); }
};

/// In seconds.
struct Duration {
  static std::string takes() { return "a duration such as 30s, 10min or 2h"; }
  static void read(const ConfigValue& value, double& member, const Site& site);
  static ConfigValue write(double member);
};

struct StepsOrDuration {
  static std::string takes() { return "a number of steps, or a duration such as 30s, 10min or 2h"; }
  static void read(const ConfigValue& value, Interval& member, const Site& site);
  static ConfigValue write(const Interval& member);
};

/// Any mapping, kept as JSON.
struct Mapping {
  static std::string takes() { return "a mapping"; }
  static void read(const ConfigValue& value, std::string& member, const Site& site);
  static ConfigValue write(const std::string& member);
};

/// An enumeration, whose `names` are in the order of its values.
struct Choice {
  std::vector<std::string> names;

  std::string takes() const;
  std::optional<std::size_t> find(const ConfigValue& value, const Site& site) const;
  ConfigValue name(std::size_t index) const;

  template <class Enum>
  void read(const ConfigValue& value, Enum& member, const Site& site) const {
    if (const auto index = find(value, site)) member = static_cast<Enum>(*index);
  }
  template <class Enum>
  ConfigValue write(Enum member) const {
    return name(static_cast<std::size_t>(member));
  }
  /// For a member that holds the name itself.
  void read(const ConfigValue& value, std::string& member, const Site& site) const;
  static ConfigValue write(const std::string& member) { return Pattern::write(member); }
};

struct ChoiceOrFile {
  Choice choice;
  std::string extension;

  std::string takes() const;
  void read(const ConfigValue& value, std::string& member, const Site& site) const;
  static ConfigValue write(const std::string& member) { return Path::write(member); }
};

/// Whether `value` is the given word, in any case.
bool is_word(const ConfigValue& value, std::string_view word);
/// `auto` is a null, and other words are text.
ConfigValue write_word(const std::string& word);

/// A member that may be empty, for which users may have a `word` such as auto.
template <class Type>
struct Optional {
  Type type;
  std::string word = {};

  std::string takes() const { return word.empty() ? type.takes() : type.takes() + ", or " + word; }

  template <class T>
  void read(const ConfigValue& value, std::optional<T>& member, const Site& site) const {
    member.reset();
    if (word.empty() || !is_word(value, word)) type.read(value, member.emplace(), site);
  }
  template <class T>
  ConfigValue write(const std::optional<T>& member) const {
    return member ? type.write(*member) : write_word(word);
  }
};
template <class Type, class... Word>
Optional(Type, Word...) -> Optional<Type>;

/// Any number of items for a vector, and exactly its size for an array.
template <class Type>
struct List {
  Type type;
  std::string shape = "a list";

  std::string takes() const { return shape + ", each " + type.takes(); }

  template <class Items>
  void read(const ConfigValue& value, Items& member, const Site& site) const {
    if constexpr (requires { member.resize(0); }) member.resize(value.items.size());
    if (value.kind != ConfigValue::Kind::list || value.items.size() != member.size()) {
      site.reject(value, value.is_scalar() ? "write it in [brackets]" : "");
      return;
    }
    for (std::size_t i = 0; i < member.size(); ++i) {
      const std::string name = site.name + '[' + std::to_string(i) + ']';
      type.read(value.items[i], member[i], {name, type.takes(), site.problems});
    }
  }
  template <class Items>
  ConfigValue write(const Items& member) const {
    ConfigValue list{.kind = ConfigValue::Kind::list};
    for (const auto& item : member) list.items.push_back(type.write(item));
    return list;
  }
};
template <class Type, class... Shape>
List(Type, Shape...) -> List<Type>;

/// A list whose brackets may be left out around one item.
template <class Type>
struct OneOrList {
  List<Type> list;

  std::string takes() const { return list.type.takes() + ", or a list of them"; }

  template <class T>
  void read(const ConfigValue& value, std::vector<T>& member, const Site& site) const {
    if (value.kind == ConfigValue::Kind::list) return list.read(value, member, site);
    member.resize(1);
    list.type.read(value, member[0], site);
  }
  template <class T>
  ConfigValue write(const std::vector<T>& member) const {
    return member.size() == 1 ? list.type.write(member[0]) : list.write(member);
  }
};

/// One key of an `Owner`.
template <class Owner>
struct Field {
  std::string name, takes, help;
  std::function<void(const ConfigValue&, Owner&, const Site&)> read;
  std::function<ConfigValue(const Owner&)> write;
};

template <class Owner, class T, class Type>
Field<Owner> key(const char* name, T Owner::*member, const Type& type, const char* help = "") {
  return {name, type.takes(), help,
          [=](const ConfigValue& value, Owner& owner, const Site& site) {
            type.read(value, owner.*member, site);
          },
          [=](const Owner& owner) { return type.write(owner.*member); }};
}

/// Says that `name` is not a key, and which of `names` is nearest.
void reject_unknown(const std::string& name, const ConfigValue& value,
                    const std::vector<std::string>& names, Problems& problems);

/// A mapping of known keys, of which the first few are required.
template <class Owner>
struct Record {
  std::vector<Field<Owner>> fields;
  std::size_t required = 1;

  std::string takes() const {
    std::string names;
    for (const Field<Owner>& field : fields) names += (names.empty() ? "" : ", ") + field.name;
    return "a mapping {" + names + "}";
  }

  void read(const ConfigValue& value, Owner& member, const Site& site) const {
    if (!value.is_mapping()) return site.reject(value);
    std::vector<std::string> names;
    for (const Field<Owner>& field : fields) {
      names.push_back(site.name + '.' + field.name);
      const ConfigValue* item = value.find(field.name);
      if (item != nullptr && !is_word(*item, "null")) {
        field.read(*item, member, {names.back(), field.takes, site.problems});
      } else if (names.size() <= required) {
        site.problems.add(value.place, names.back() + " is required: " + field.takes);
      }
    }
    for (const ConfigValue& item : value.items) {
      const std::string name = site.name + '.' + item.name;
      if (std::find(names.begin(), names.end(), name) == names.end()) {
        reject_unknown(name, item, names, site.problems);
      }
    }
  }

  ConfigValue write(const Owner& member) const {
    ConfigValue mapping{.kind = ConfigValue::Kind::mapping};
    for (const Field<Owner>& field : fields) {
      mapping.items.push_back(field.write(member));
      mapping.items.back().name = field.name;
    }
    return mapping;
  }
};

}  // namespace sennit::config
