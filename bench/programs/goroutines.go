// Goroutines that only a signal can preempt, beside others that keep the collector busy.
package main

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
)

type tree struct{ left, right *tree }

func grow(depth int) *tree {
	if depth == 0 {
		return nil
	}
	return &tree{grow(depth - 1), grow(depth - 1)}
}

func (t *tree) size() int {
	if t == nil {
		return 0
	}
	return 1 + t.left.size() + t.right.size()
}

func spin(stop *int32, done *sync.WaitGroup) {
	laps := 0
	for atomic.LoadInt32(stop) == 0 {
		laps++
	}
	fmt.Fprintln(os.Stderr, "laps:", laps)
	done.Done()
}

func main() {
	runtime.GOMAXPROCS(2)
	var stop int32
	var done sync.WaitGroup
	done.Add(2)
	go spin(&stop, &done)
	go spin(&stop, &done)

	sizes := make(chan int)
	for worker := 0; worker < 8; worker++ {
		go func() { sizes <- grow(15).size() }()
	}
	total := 0
	for worker := 0; worker < 8; worker++ {
		total += <-sizes
	}
	runtime.GC()
	atomic.StoreInt32(&stop, 1)
	done.Wait()
	fmt.Println("nodes:", total)
}
