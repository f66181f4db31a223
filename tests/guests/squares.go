// Each number is squared by a goroutine of its own, with a collection in between.
package main

import (
	"fmt"
	"runtime"
)

//go:noinline
func square(n int, results chan int) {
	results <- times(n, n)
}

//go:noinline
func times(a, b int) int {
	return a * b
}

func main() {
	results := make(chan int)
	for n := 1; n <= 3; n++ {
		go square(n, results)
		fmt.Println(<-results)
		runtime.GC()
	}
}
