// collector MEGABYTES: keeps that much live in trees, which four goroutines replace one by one, so
// that the collector stays busy. Another goroutine sleeps for 1 ms in a loop.
package main

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"
)

const (
	workers = 4
	rounds  = 6
	// A tree of this depth takes a megabyte.
	depth = 15
)

type node struct {
	left, right *node
	sum, height int
}

func grow(height int) *node {
	if height == 1 {
		return &node{sum: 1}
	}
	left, right := grow(height-1), grow(height-1)
	return &node{left, right, left.sum + right.sum, height}
}

func tick(done <-chan bool, result chan<- time.Duration) {
	var longest time.Duration
	for last := time.Now(); ; {
		time.Sleep(time.Millisecond)
		now := time.Now()
		if wait := now.Sub(last); wait > longest {
			longest = wait
		}
		last = now
		select {
		case <-done:
			result <- longest
			return
		default:
		}
	}
}

func main() {
	megabytes, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	done, result := make(chan bool), make(chan time.Duration)
	go tick(done, result)
	trees := make([]*node, megabytes)
	var running sync.WaitGroup
	for worker := 0; worker < workers; worker++ {
		running.Add(1)
		go func(first int) {
			defer running.Done()
			for index := first; index < rounds*len(trees); index += workers {
				trees[index%len(trees)] = grow(depth)
			}
		}(worker)
	}
	running.Wait()
	close(done)
	fmt.Printf("longest wait: %.1f ms\n", (<-result).Seconds()*1000)
}
