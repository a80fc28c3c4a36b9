import counted_time
import fixed_seed
import on_import
import stand_in

stand_in.hand_over()
on_import.install(counted_time.PATCHES | fixed_seed.PATCHES)
