// A program to attach to. It says "ready", runs until the file `stop` exists, and checks itself.
package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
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

func check(holds bool) {
	if !holds {
		panic("a check has failed")
	}
}

func goesOn() bool {
	_, err := os.Stat("stop")
	return err != nil
}

func main() {
	var sent int64
	var workers sync.WaitGroup
	reader, writer, err := os.Pipe()
	check(err == nil)
	for worker := 0; worker < 3; worker++ {
		workers.Add(1)
		go func() {
			defer workers.Done()
			for bytes := make([]byte, 8); goesOn(); time.Sleep(5 * time.Millisecond) {
				check(grow(12).size() == 4095)
				rand.Read(bytes)
				count, err := writer.Write(bytes)
				check(err == nil)
				fmt.Printf("%d %x %d\n", atomic.AddInt64(&sent, int64(count)), bytes, time.Now().UnixNano())
			}
		}()
	}
	go func() {
		workers.Wait()
		writer.Close()
	}()
	fmt.Println("ready")
	received, err := io.Copy(io.Discard, reader)
	check(err == nil && received == atomic.LoadInt64(&sent))
}
