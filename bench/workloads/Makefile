CC = gcc
CFLAGS = -O2

all: $(patsubst %.c,%.o,$(wildcard *.c))
