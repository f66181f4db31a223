// As failures.c, in C++.
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#define APART __attribute__((noipa))

namespace shop {
volatile long sink;

struct Price { long cents = 5; };
struct Order { long id = 0; std::unique_ptr<Price> price = std::make_unique<Price>(); long edits = 0; size_t line = 0; };
struct Listener { virtual void notify() { sink = 1; } virtual ~Listener() = default; };
struct Tally { long count; };

APART void innocent_edit(Order &order) { order.id++; order.edits++; sink = (long)order.price.get() + order.line; }
APART void innocent_reprice(Order &order) { order.price = std::make_unique<Price>(); order.line = 1; }
APART void archive(Order &order) { auto taken = std::move(order.price); sink = taken->cents; }
APART void bill(const Order &order) { sink = order.price->cents; }

void moved_from() {
    std::vector<Order> orders(1);
    innocent_reprice(orders[0]);
    archive(orders[0]);
    orders.resize(50);
    innocent_edit(orders[0]);
    bill(orders[0]);
}

APART Listener *subscribe() { return new Listener; }
APART void unsubscribe(Listener *listener) { delete listener; sink = 0; }
APART Tally *start_tally() { return new Tally{42}; }
APART void broadcast(Listener *listener) { listener->notify(); sink = 0; }

void deleted_listener() {
    Order order;
    Listener *listener = subscribe();
    unsubscribe(listener);
    start_tally(); // cppcheck-suppress leakReturnValNotUsed
    innocent_edit(order);
    broadcast(listener);
}

APART void skip_lines(Order &order) { order.line = 99; }
APART void print_line(const std::vector<long> &lines, const Order &order) { sink = lines.at(order.line); }

void uncaught_exception() {
    Order order;
    innocent_reprice(order);
    skip_lines(order);
    innocent_edit(order);
    print_line({1, 2, 3}, order);
}
}

#define CASE(name) if (strcmp(argv[1], #name) == 0) shop::name()
int main(int, char **argv) { CASE(moved_from); CASE(deleted_listener); CASE(uncaught_exception); }
