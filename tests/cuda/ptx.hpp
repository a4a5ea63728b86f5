// Interprets the part of PTX that kvloft's kernel uses, so that the test double runs the shipped text.
#ifndef DOUBLE_PTX_HPP
#define DOUBLE_PTX_HPP

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

enum Op {
    Move,
    Add,
    Mul,
    Mad,
    Div,
    Rem,
    And,
    Shl,
    Shr,
    Select,
    Equal,
    Unequal,
    AtLeast,
    Load,
    Store,
    Branch,
    Return
};

// Registers, parameters, labels and literals are all numbered slots.
struct Instruction {
    Op op;
    int guard = -1, bytes = 8, count = 1;
    uint64_t offset = 0;
    std::vector<int> slots;
};

class Kernel {
public:
    std::string name;
    std::vector<int> parameters;

    explicit Kernel(const std::string &source) {
        const auto text = std::regex_replace(source, std::regex("//.*"), "");
        const auto entry = text.find(".entry ") + 7, open = text.find('(', entry),
                   body = text.find('{', open);
        name = text.substr(entry, open - entry);
        const auto declared = words(text.substr(open + 1, text.find(')', open) - open - 1));
        for (size_t at = 2; at < declared.size(); at += 3) parameters.push_back(slot(declared[at]));
        std::istringstream statements(text.substr(body + 1));
        for (std::string statement; std::getline(statements, statement, ';');) parse(words(statement));
        for (const char *place : {"%ctaid.x", "%nctaid.x", "%tid.x", "%ntid.x"})
            special_.push_back(slot(place));
    }

    // `reach` gives the host's pointer for an access, or throws.
    template <class Reach>
    void run(uint32_t blocks, uint32_t threads, const std::vector<uint64_t> &arguments, Reach &&reach) const {
        for (uint32_t thread = 0; thread < blocks * threads; thread++) {
            auto values = initial_;
            const uint32_t place[] = {thread / threads, blocks, thread % threads, threads};
            for (int at = 0; at < 4; at++) values[special_[at]] = place[at];
            for (size_t at = 0; at < arguments.size(); at++) values[parameters[at]] = arguments[at];
            run_thread(values.data(), reach);
        }
    }

private:
    static std::vector<std::string> words(std::string text) {
        for (char &letter : text)
            if (std::strchr(",{}[]", letter)) letter = ' ';
        std::istringstream stream(text);
        std::vector<std::string> all;
        for (std::string word; stream >> word;) all.push_back(word);
        return all;
    }

    int slot(const std::string &word) {
        const auto [found, is_new] = slots_.emplace(word, initial_.size());
        if (is_new) initial_.push_back(std::isdigit(word[0]) ? std::stoull(word) : 0xdeadbeefdeadbeef);
        return found->second;
    }

    void parse(const std::vector<std::string> &words) {
        static const std::pair<const char *, Op> names[] = {
            {"ld.param.", Move},   {"mov.", Move},         {"cvt.u", Move},        {"add.u", Add},
            {"mul.lo.u", Mul},     {"mad.lo.u", Mad},      {"div.u", Div},         {"rem.u", Rem},
            {"and.b", And},        {"shl.b", Shl},         {"shr.u", Shr},         {"selp.", Select},
            {"setp.eq.u", Equal},  {"setp.ne.u", Unequal}, {"setp.ge.u", AtLeast}, {"ld.global.", Load},
            {"st.global.", Store}, {"bra", Branch},        {"ret", Return}};
        auto word = words.begin();
        if (word == words.end() || *word == ".reg") return;
        if (word->back() == ':') {
            const int label = slot(word->substr(0, word->size() - 1));
            initial_[label] = code_.size();
            ++word;
        }
        Instruction instruction;
        if ((*word)[0] == '@') instruction.guard = slot((word++)->substr(1));
        const auto known = std::find_if(std::begin(names), std::end(names),
                                        [&](const auto &one) { return word->rfind(one.first, 0) == 0; });
        if (known == std::end(names)) throw std::runtime_error("unknown instruction " + *word);
        instruction.op = known->second;
        // The first type is the result's.
        static const std::regex type(R"(\.[ub](\d+))");
        if (std::smatch bits; std::regex_search(*word, bits, type))
            instruction.bytes = std::stoi(bits[1]) / 8;
        if (word->find(".v2.") != std::string::npos) instruction.count = 2;
        while (++word != words.end()) {
            const auto plus = word->find('+');
            if (plus != std::string::npos) instruction.offset = std::stoull(word->substr(plus + 1));
            instruction.slots.push_back(slot(word->substr(0, plus)));
        }
        code_.push_back(instruction);
    }

    template <class Reach>
    void run_thread(uint64_t *values, Reach &reach) const {
        for (size_t next = 0;;) {
            const Instruction &now = code_.at(next++);
            if (now.guard >= 0 && !values[now.guard]) continue;
            const auto at = [&](int index) -> uint64_t & { return values[now.slots[index]]; };
            const auto set = [&](uint64_t value) {
                at(0) = now.bytes == 8 ? value : static_cast<uint32_t>(value);
            };
            switch (now.op) {
                case Move:
                    set(at(1));
                    break;
                case Add:
                    set(at(1) + at(2));
                    break;
                case Mul:
                    set(at(1) * at(2));
                    break;
                case Mad:
                    set(at(1) * at(2) + at(3));
                    break;
                case Div:
                    set(at(1) / at(2));
                    break;
                case Rem:
                    set(at(1) % at(2));
                    break;
                case And:
                    set(at(1) & at(2));
                    break;
                case Shl:
                    set(at(1) << at(2));
                    break;
                case Shr:
                    set(at(1) >> at(2));
                    break;
                case Select:
                    set(at(3) ? at(1) : at(2));
                    break;
                case Equal:
                    set(at(1) == at(2));
                    break;
                case Unequal:
                    set(at(1) != at(2));
                    break;
                case AtLeast:
                    set(at(1) >= at(2));
                    break;
                case Load: {
                    const char *from = reach(at(now.count) + now.offset, now.bytes * now.count);
                    for (int part = 0; part < now.count; part++)
                        std::memcpy(&(at(part) = 0), from + part * now.bytes, now.bytes);
                    break;
                }
                case Store: {
                    char *to = reach(at(0) + now.offset, now.bytes * now.count);
                    for (int part = 0; part < now.count; part++)
                        std::memcpy(to + part * now.bytes, &at(1 + part), now.bytes);
                    break;
                }
                case Branch:
                    next = at(0);
                    break;
                case Return:
                    return;
            }
        }
    }

    std::map<std::string, int> slots_;
    std::vector<uint64_t> initial_;
    std::vector<Instruction> code_;
    std::vector<int> special_;
};

}  // namespace ptx

#endif
