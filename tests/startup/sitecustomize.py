import counted_time
import stand_in

stand_in.hand_over()
counted_time.install()
